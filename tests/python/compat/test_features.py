"""The private names that features need: that they exist, and what is said when one does not."""

import inspect
import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from torch import nn

import farstep
from farstep._compat import features
from farstep._compat.features import FEATURES, bind, require
from farstep._compat.versions import SUPPORTED
from servers import run_command

# Of the standard library, or such that Farstep trains correctly where a version lacks them.
UNCHECKED = {
    *("_getframe", "_is_owned", "_replace", "_checkpoint_wrapped_module", "_delay_all_reduce"),
    *("_hooks", "_last_lr", "_opt_called", "_wrapped_by_lr_sched"),
    "_args_from_interpreter_flags",
}


@pytest.fixture(autouse=True)
def nothing_checked_yet():
    require.cache_clear()


@pytest.mark.parametrize("feature", FEATURES)
def test_the_installed_frameworks_have_what_each_feature_needs(feature):
    if feature in ("GPUs", "NCCL") and not torch.version.cuda:
        pytest.skip("this PyTorch was built without CUDA")
    if feature == "FarstepStrategy":
        pytest.importorskip("lightning", reason="the oldest stack has pytorch_lightning alone")
    assert [name for name in FEATURES[feature] if not features._exists(name)] == []


def test_every_private_name_in_use_belongs_to_a_feature():
    # The second has the names within stored files, which no installed version need have.
    files = Path(features.__file__).parent.glob("*.py")
    files = [file for file in files if file.name not in ("features.py", "stored_state.py")]
    source = "".join(file.read_text() for file in files)
    used = set(re.findall(r'(?<=[.:"])(?<!self\.)(?<! \.)(?<! \.\.)_[A-Za-z]\w*', source))
    listed = {word for names in FEATURES.values() for word in re.findall(r"\w+", " ".join(names))}
    assert used - listed == UNCHECKED


@pytest.mark.parametrize(
    ("name", "exists"),
    [
        ("torch.nn:Module._parameters", True),  # Only instances have it.
        ("torch.nn:Linear._renamed|_parameters", True),
        ("torch.nn:Module._renamed", False),
        ("torch.nn:Renamed._parameters", False),
        ("torch._renamed:Module", False),
    ],
)
def test_a_name_is_found_wherever_it_is_and_nowhere_else(name, exists):
    assert features._exists(name) is exists


def test_set_up_names_what_is_missing_and_leaves_other_features_working(adamw, monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    model = nn.Linear(4, 4)
    before = model.weight.detach().clone()
    optimizer = adamw(model.parameters())
    with pytest.raises(farstep.UsageError) as refusal:
        farstep.stream_weights(model, optimizer, "1MiB")
    assert str(refusal.value) == (
        f"PyTorch {torch.__version__} has no torch._C._storage_Use_Count, which Farstep needs for "
        "stream_weights(); install a version that Farstep is tested with: "
        + " or ".join(SUPPORTED["torch"].tested)
    )
    assert torch.equal(model.weight, before)
    farstep.overlap(model, optimizer)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    assert not torch.equal(model.weight, before)


def test_a_trainer_refuses_a_base_that_would_never_call_an_override(monkeypatch):
    import transformers

    from farstep.transformers import Trainer

    # As in a version that has neither the method nor any call of it.
    for name, method in inspect.getmembers(transformers.Trainer, inspect.isfunction):
        if "_run_epoch" in (name, *inspect.unwrap(method).__code__.co_names):
            monkeypatch.delattr(transformers.Trainer, name)
    installed = re.escape(version("transformers"))
    with pytest.raises(farstep.UsageError, match=f"Transformers {installed} has no .*_run_epoch"):
        Trainer()


def test_a_bound_name_is_the_object_itself_or_raises_when_called():
    assert bind("torch._C:_has_storage") is torch._C._has_storage
    missing = bind("torch._C:_renamed")
    with pytest.raises(farstep.UsageError, match=r"has no torch\._C\._renamed"):
        missing()


def test_training_imports_no_optional_framework():
    script = """
import sys, torch, farstep
model = torch.nn.Linear(4, 4)
with farstep.AdamW(model.parameters()) as optimizer:
    farstep.stream_weights(model, optimizer, "1MiB")
print(sys.modules.keys() & {"accelerate", "deepspeed", "lightning", "peft", "transformers"})
"""
    result = run_command("-c", script, program=(sys.executable,))
    assert result.stdout == "set()\n", result.stderr
