"""Scripts that know nothing of Farstep, under `farstep run` and without it."""

import importlib.util
import json
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch

from servers import TIED_TO_PARENT

SCRIPT = Path(__file__).with_name("unchanged.py")
FARSTEP = ("-m", "farstep.run")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
TORCHRUN += ("--nproc-per-node=2",)
LAUNCH = ("-m", "accelerate.commands.launch", "--cpu", "--num_processes=1")
LIGHTNINGS = [name for name in ("lightning", "pytorch_lightning") if importlib.util.find_spec(name)]


def python(*words):
    command = [*TIED_TO_PARENT, sys.executable, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)


def outcomes(folder, before, ways):
    """Returns them by way, and the classes that were said to be taken over."""
    folder.mkdir()
    result = python(*before, SCRIPT, folder, *ways)
    assert result.returncode == 0, result.stderr
    told = re.findall(r"farstep run: took over (\w+); its optimizer's state is on", result.stderr)
    return {way: torch.load(folder / f"{way}.pt") for way in ways}, told


def assert_same(ours, theirs):
    for way, outcome in theirs.items():
        assert (ours[way].pop("library"), outcome.pop("library")) == ("farstep", "torch")
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)


def test_each_framework_trains_as_it_would_have(server, tmp_path, monkeypatch):
    ways = ["trainer", "accelerate", *LIGHTNINGS]
    theirs, _ = outcomes(tmp_path / "stock", (), ways)
    config = tmp_path / "ds config.json"
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "overlap_comm": True}
    config.write_text(json.dumps({"zero_optimization": zero, "gradient_clipping": "auto"}))
    monkeypatch.setenv("DEEPSPEED_CONFIG", str(config))
    ours, told = outcomes(tmp_path / "ours", (*FARSTEP, "--servers", server.address), ways)
    assert told == ["Doubling", "Accelerator", *["Trainer"] * len(LIGHTNINGS)]
    assert_same(ours, theirs)
    saved = (tmp_path / "ours/trainer/checkpoint-4/training_args.bin").read_bytes()
    assert str(config).encode() in saved
    assert b"farstep." not in saved.replace(bytes(tmp_path), b"")


def test_a_process_that_the_script_spawns_is_taken_over(tmp_path):
    ours, told = outcomes(tmp_path / "ours", FARSTEP, ["spawned"])
    assert (told, ours["spawned"]["library"]) == (["Accelerator"], "farstep")


CHOICES = """
import os, sys
sys.path.insert(0, sys.argv[1])
import pytorch_lightning, torch, transformers, accelerate, farstep.transformers
from unchanged import Network, samples

def attempt(name, action):
    try:
        print(name, action(), sep=": ")
    except farstep.UsageError as error:
        print(name, error, sep=": ")

def train(kind=transformers.Trainer, deepspeed=None, **options):
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no"}
    args = transformers.TrainingArguments(sys.argv[2], max_steps=1, deepspeed=deepspeed, **quiet)
    trainer = kind(Network(), args, train_dataset=samples(), **options)
    trainer.train()
    return trainer.farstep._settings.job

attempt("conflict", lambda: train(farstep.transformers.Trainer, job="other"))
attempt("config", lambda: train(deepspeed={"optimizer": {"type": "Lamb"}}))
attempt("own", lambda: train(farstep.transformers.Trainer, delta=True))
attempt("second", train)
attempt("strategy", lambda: pytorch_lightning.Trainer(strategy="fsdp"))
given = pytorch_lightning.strategies.DDPStrategy(process_group_backend="mpi")
taken = pytorch_lightning.Trainer(strategy=given, accelerator="cpu", logger=False).strategy
print("ddp:", taken.strategy_name, taken.process_group_backend)
os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_GRADIENT_CLIPPING="0.25")
print("rank:", accelerate.Accelerator().process_index)
attempt("launcher", train)
net = Network()
attempt("loop", lambda: accelerate.Accelerator().prepare(net, torch.optim.Adam(net.parameters())))
attempt("plugin", lambda: accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin()))
os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_GRADIENT_CLIPPING="1.0")
os.environ.update(ACCELERATE_DEEPSPEED_ZERO_STAGE="3")
os.environ.update(ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE="cpu")
args = transformers.TrainingArguments(sys.argv[2], use_cpu=True, report_to="none")
config = transformers.Trainer(Network(), args)._farstep_config()
print("streams:", "device_memory" in config.options)
"""


def test_what_the_script_chooses_is_kept_or_refused(start_server, tmp_path):
    (tmp_path / "choices.py").write_text(CHOICES)
    server, job = start_server(), uuid.uuid4().hex
    options = ("--servers", server.address, "--job", job)
    result = python(*FARSTEP, *options, tmp_path / "choices.py", SCRIPT.parent, tmp_path)
    assert result.returncode == 0, result.stderr
    for pattern in [
        "conflict: the script passes job='other', but `farstep run` was given",
        r"config: .*\s.*optimizer\.type",
        f"own: {job}",
        "second: the script trains with a second Trainer",
        "strategy: .* cannot take the place of the strategy fsdp",
        "ddp: farstep mpi",
        "streams: True",
        "rank: 0",
        "loop: the script's Accelerator is set up for DeepSpeed",
        "plugin: the script's Accelerator is set up for DeepSpeed",
        r"launcher: .*\s.*gradient_clipping.*max_grad_norm",
    ]:
        assert re.search(f"^{pattern}", result.stdout, re.MULTILINE), (pattern, result.stdout)
    assert [each["name"] for each in server.jobs()] == [job]


@pytest.mark.large
@pytest.mark.parametrize(
    ("stock", "before", "ways"),
    [
        (TORCHRUN, (*TORCHRUN, *FARSTEP), ["trainer", "accelerate"]),
        (TORCHRUN, (*FARSTEP, *TORCHRUN), ["accelerate"]),
        (LAUNCH, (*LAUNCH, *FARSTEP), ["accelerate"]),
        ((), FARSTEP, ["lightning"]),
        ((), FARSTEP, ["pytorch_lightning-ddp"]),
    ],
    ids=["under torchrun", "around torchrun", "under accelerate", "lightning", "pytorch_lightning"],
)
def test_launchers_start_ranks_that_are_taken_over(stock, before, ways, tmp_path, monkeypatch):
    monkeypatch.setenv("RANKS_FOR_LIGHTNING", "2")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    theirs, _ = outcomes(tmp_path / "stock", stock, ways)
    ours, told = outcomes(tmp_path / "ours", before, ways)
    assert len(told) == len(ways)
    assert_same(ours, theirs)
