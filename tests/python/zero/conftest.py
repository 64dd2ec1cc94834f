import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from imported import assert_holds
from zero_runs import RUNS, SAVED_AT, Model, trained

from farstep._zero import command
from servers import TIED_TO_PARENT


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    program = [*TIED_TO_PARENT, sys.executable, "-m", "zero.zero_runs", folder]
    subprocess.run(program, cwd=Path(__file__).parents[1], check=True)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


@pytest.fixture
def copy(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name, tmp_path / name)


@pytest.fixture
def convert(out, capsys):
    """The command without its start-up, which takes seconds. Returns what it printed."""

    def call(source):
        assert command.main([str(source), str(out)]) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return call


@pytest.fixture
def refusal(out, capsys):
    def call(source):
        assert command.main([str(source), str(out)]) == 1
        assert not out.parent.exists()
        return capsys.readouterr().err

    return call


@pytest.fixture
def assert_loads(adamw, saved, out):
    """That `out` holds exactly what DeepSpeed did when it saved the run."""

    def check(name):
        model = Model()
        optimizer = adamw([{"params": [pair]} for pair in trained(model)])
        optimizer.load(out)
        step = SAVED_AT - sum(step < SAVED_AT for step in RUNS[name].overflows)
        expected = torch.load(saved / f"{name}.pt")[SAVED_AT]
        assert_holds(optimizer, trained(model), expected, step, rtol=0, atol=0)

    return check
