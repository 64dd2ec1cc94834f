"""DeepSpeed's optimizers and those of requirements-optimizers.txt, against their own runs."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from loops import spawn, train
from small_runs import Small, formats, small, stock

import farstep
from zero.zero_runs import import_deepspeed

pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    wanted = Path(__file__).parents[3] / "requirements-optimizers.txt"
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    subprocess.run([sys.executable, "-m", *install, "--target", folder, "-r", wanted], check=True)
    return folder


def with_libraries(check, libraries, folder):
    from transformers.utils import import_utils

    sys.path.append(str(libraries))
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    torch.compiler.set_stance("force_eager")
    # Transformers has looked for them before they were on the path.
    import_utils.is_bitsandbytes_available.cache_clear()
    import_utils.is_torchao_available.cache_clear()
    check(folder)


def assert_same_moves(ours, theirs, share):
    """Of how far each tensor has moved. In 8 bits, single elements differ by much more."""
    assert ours.rates == pytest.approx(theirs.rates[-len(ours.rates) :])
    size = torch.max if share < 0.01 else torch.mean
    tensors = (each.parameters() for each in (ours.model, theirs.model, Small()))
    for mine, expected, start in zip(*tensors, strict=True):
        error = (size((mine - expected).abs()) / size((expected - start).abs())).item()
        assert error < share, (type(theirs.optimizer), error)


def takes_objects(folder):
    import bitsandbytes.optim as bnb
    import torchao.optim as ao

    # Its package imports torchvision, which its optimizers do not need.
    sys.modules["timm"] = timm = type(sys)("timm")
    timm.__path__ = [str(Path(sys.path[-1], "timm"))]
    sys.modules["timm.optim"] = optim = type(sys)("timm.optim")
    optim.__path__ = [str(Path(sys.path[-1], "timm/optim"))]
    from timm.optim.lion import Lion

    exact = [bnb.Adam, bnb.PagedAdamW32bit, bnb.Lion, bnb.Adagrad, Lion]
    exact.append(partial(bnb.SGD, momentum=0.8, dampening=0.3, nesterov=True))
    narrow = [bnb.Adam8bit, bnb.Lion8bit, bnb.Adagrad8bit, ao.Adam8bit, ao.AdamW8bit, ao.AdamWFp8]
    for kind in (*exact, *narrow):
        plan = small("accelerate", folder, optimizer=partial(kind, lr=0.02, weight_decay=0.3))
        assert_same_moves(train(plan), stock(plan), 1e-3 if kind in exact else 0.1)

    def overridden(config, params):
        bnb.GlobalOptimManager.get_instance().override_config(params[1], key_value_dict=config)
        return bnb.AdamW8bit(params)

    plan = small("accelerate", folder, optimizer=bnb.AdamW8bit)
    assert formats(train(plan))["head.weight"] == "int8"
    wide = train(replace(plan, optimizer=partial(overridden, {"optim_bits": 32})))
    assert formats(wide)["head.weight"] == "fp32"
    for make, message in (
        (partial(overridden, {"lr": 1}), "the override of lr"),
        (bnb.LAMB, "LAMB is not known"),
        (bnb.AdEMAMix8bit, "AdEMAMix8bit is not known"),
        (partial(Lion, caution=True), "remove caution=True"),
        (partial(ao.AdamW8bit, amsgrad=True), "amsgrad"),
    ):
        with pytest.raises(farstep.UsageError, match=message):
            train(replace(plan, optimizer=make))
    sys.modules["bitsandbytes"].__version__ = "0.49.2"
    bnb.GlobalOptimManager.get_instance().initialize()
    with pytest.raises(farstep.UsageError, match="adds its decay to the gradient"):
        train(replace(plan, optimizer=partial(bnb.Lion, weight_decay=0.1)))


def follows_and_resumes_the_trainer(folder):
    for optim in ("paged_adamw_32bit", "lion_32bit", "adamw_8bit", "lion_8bit", "adamw_torch_8bit"):
        settings = {"optim": optim, "adam_beta2": 0.9, "adam_epsilon": 1e-5}
        plan = small("trainer", folder / "ours", arguments=settings, save_every=2)
        theirs, share = stock(plan, folder=folder / optim), 1e-3 if "32" in optim else 0.05
        assert_same_moves(train(plan), theirs, share)
        heir = train(replace(plan, checkpoint=folder / optim / "checkpoint-2"))
        assert len(heir.rates) == 2
        assert_same_moves(heir, theirs, share)


def takes_deepspeeds(folder):
    ops = import_deepspeed().ops
    for kind in (ops.adagrad.DeepSpeedCPUAdagrad, ops.lion.DeepSpeedCPULion):
        plan = small("trainer", folder / "ours", optimizer=partial(kind, lr=0.02, weight_decay=0.3))
        theirs = stock(plan, folder=folder / kind.__name__, save_every=2)
        for start in (None, folder / kind.__name__ / "checkpoint-2"):
            ours = train(replace(plan, checkpoint=start))
            # The data has 13 tokens, and for Lion the rows of the others have the sign of zero.
            rows = 13 if "Lion" in kind.__name__ else None
            mine, expected = (
                [each.table.weight[:rows], *each.head.parameters()]
                for each in (ours.model, theirs.model)
            )
            torch.testing.assert_close(mine, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("check", [takes_objects, follows_and_resumes_the_trainer])
def test_against_the_library(check, libraries, rank_servers, tmp_path):
    spawn(with_libraries, 1, rank_servers, check=check, libraries=libraries, folder=tmp_path)


@pytest.mark.timeout(900)
def test_against_deepspeeds_kernels(rank_servers, tmp_path):
    builders = import_deepspeed().ops.op_builder
    for builder in (builders.CPUAdagradBuilder, builders.CPULionBuilder):
        builder().load()  # Compiling takes longer than a rank may.
    spawn(takes_deepspeeds, 1, rank_servers, folder=tmp_path)
