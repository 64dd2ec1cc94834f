"""`checkpoint export` of other rules, smaller moments and the moving average."""

from dataclasses import replace

import loops
import pytest
import torch
from exports import export, masters_of
from loops import FRAMEWORKS, Plan, checkpoint_of, need_package, spawn, train
from safetensors.torch import load_file
from test_export_model import assert_loads
from test_export_optimizer import converted, same_samples, stock, without_dropout

import farstep
from released import stored
from servers import CHUNK, run_command
from tensors import randn, randomize_gradients


class Lion(torch.optim.Optimizer):
    """As the paper has it, with the usual name for its state."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                moment = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
                p.mul_(1 - group["lr"] * group["weight_decay"])
                p.sub_(group["lr"] * moment.lerp(p.grad, 1 - group["betas"][0]).sign())
                moment.lerp_(p.grad, 1 - group["betas"][1])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"moments": "int8", "average": 0.5}),
        ("Adam", {"amsgrad": True, "moments": "bf16"}),
        ("AdamW", {"amsgrad": True, "average": 0.5}),
        ("SGD", {"maximize": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "moments": "int8"}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Lion", {"moments": "bf16"}),
        ("Adagrad", {"initial_accumulator_value": 3, "lr_decay": 0.1, "moments": "int8"}),
    ],
    ids=str,
)
def test_the_stock_optimizer_takes_the_same_next_step(adamw, tmp_path, name, options):
    """It is made without the options, which the file must bring."""
    params = {"odd": randn(3), "large": randn(CHUNK + 259), "idle": randn(5)}
    ours = adamw(params.items(), kind=getattr(farstep, name), weight_decay=0.1, **options)
    for _ in range(2):
        randomize_gradients([params["odd"], params["large"]])
        ours.step()
    ours.save(tmp_path / "saved")
    said = export(tmp_path / "saved", tmp_path / "out", "--optimizer")
    assert ("later ones differ" in said) == ("moments" in options)
    assert ("average is left out" in said) == ("average" in options)

    weights = load_file(tmp_path / "out/model.safetensors")
    theirs = getattr(torch.optim, name, Lion)([weights[n].requires_grad_() for n in params], lr=9)
    theirs.load_state_dict(torch.load(tmp_path / "out/optimizer.pt"))
    for key in ("odd", "large"):
        state, loaded = ours.read_state(params[key]), theirs.state[weights[key]]
        assert state.keys() - loaded.keys() <= {"master", "average", "step"}
        assert all(torch.equal(value, torch.as_tensor(state[k])) for k, value in loaded.items())
    randomize_gradients(params.values())
    for key, p in params.items():
        weights[key].grad = p.grad.float()
    ours.step()
    theirs.step()
    for key, p in params.items():
        torch.testing.assert_close(weights[key].data, ours.read_state(p)["master"])


def exports_the_average(plan):
    record = train(plan)
    checkpoint, out = checkpoint_of(plan.framework, plan.folder, 3), plan.folder / "out"
    expected = masters_of(record, "average")
    assert "wrote the average at step 3" in export(checkpoint, out, "--average", "--dtype=fp32")
    if "peft" in plan.variant:
        adapter = load_file(out / "adapter_model.safetensors")
        assert len(adapter) == 8
        for key, value in adapter.items():
            assert torch.equal(value, expected[key.replace(".weight", ".default.weight")]), key
        return
    assert_loads(out, expected)
    export(checkpoint, plan.folder / "rounded", "--average")
    assert_loads(plan.folder / "rounded", expected, torch.bfloat16)
    export(checkpoint, plan.folder / "plain", "--dtype=fp32")
    assert_loads(plan.folder / "plain", masters_of(record))


def resumes_lightning_with_both_sets_of_weights(plan, decay):
    """The callback's own average is left as it is, unless it is the servers'."""
    from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

    def averaging(*others):
        callbacks = [*others, EMAWeightAveraging(decay=decay)]
        return replace(plan, steps=5, arguments={"callbacks": callbacks})

    ours = train(averaging(ModelCheckpoint(plan.folder, "checkpoint-3", every_n_train_steps=3)))
    source = checkpoint_of("lightning", plan.folder, 3)
    before, after = torch.load(source), torch.load(checkpoint := converted(plan))
    key = "network.lm_head.weight"
    for entry, flags in (("current_model_state", ()), ("state_dict", ("--average",))):
        said = export(source, plan.folder / entry, "--dtype=fp32", *flags)
        is_averaged = bool(flags) and decay == plan.options["average"]
        assert ("load_from_checkpoint" in said) != is_averaged
        exported = load_file(plan.folder / entry / "model.safetensors")["transformer.wte.weight"]
        expected = exported if is_averaged or not flags else before[entry][key]
        assert torch.equal(after[entry][key], expected)
    theirs = stock(averaging(), checkpoint)
    torch.testing.assert_close(theirs.model.state_dict(), ours.model.state_dict())


def on_every_framework(folder):
    loops.samples = same_samples
    base = Plan("", folder, steps=3, save_every=3, options={"average": 0.5, "moments": "int8"})
    for framework, variant in (*((each, "") for each in FRAMEWORKS), ("trainer", "peft")):
        changes = {"framework": framework, "variant": variant, "precision": "bf16"}
        exports_the_average(replace(base, folder=folder / (framework + variant), **changes))

    base = replace(base, build=without_dropout, options={"average": 0.5})
    base.optimizer = lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, dampening=0.5)
    for decay in (0.5, 0.9):
        plan = replace(base, framework="lightning", folder=folder / str(decay))
        resumes_lightning_with_both_sets_of_weights(plan, decay)

    plan = replace(base, framework="trainer", folder=folder / "sgd", steps=5)
    ours = train(plan)
    torch.testing.assert_close(masters_of(stock(plan, converted(plan))), masters_of(ours))


def test_the_frameworks_checkpoints_give_their_average_and_resume_with_sgd(rank_servers, tmp_path):
    """In one process, since the imports take longer than all of these runs."""
    for package in ("transformers", "accelerate", "lightning", "peft"):
        need_package(package)
    spawn(on_every_framework, 1, rank_servers, folder=tmp_path)


def test_a_frameworks_checkpoint_without_an_average_is_refused(tmp_path):
    out = tmp_path / "out"
    done = run_command("checkpoint", "export", stored.STORED / "accelerate", out, "--average")
    assert "has no moving average, since it was trained without average=" in done.stderr
    assert not out.exists()
