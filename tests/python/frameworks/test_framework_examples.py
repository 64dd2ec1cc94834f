"""The examples, as their own comments say to run them, on a tiny model made here."""

import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
from loops import spawn, world

from pretrained import save_with_tokenizer

EXAMPLES = Path(__file__).resolve().parents[3] / "examples" / "frameworks"


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("model"))


def run_example(commands, model, folder):
    rank, _ = world()
    os.chdir(folder)
    os.environ["MODEL"] = str(model)
    sys.path.insert(0, str(EXAMPLES))
    for name, *flags in commands:
        sys.argv = [name, *flags]
        with redirect_stdout(StringIO()) as output:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        if rank == 0:
            losses = re.findall(r"\bloss'?:? '?([\d.]+)", output.getvalue())
            assert len(losses) >= 2
            assert all(4 < float(loss) < 6.2 for loss in losses)
            assert list(Path("runs").rglob("manifest.json"))


@pytest.mark.parametrize(
    ("ranks", "commands"),
    [
        (1, [["with_trainer.py"], ["with_trainer.py", "--resume", "--epochs=3"]]),
        (1, [["with_trainer.py", "--lora"]]),
        (2, [["with_trainer.py", "--fsdp"]]),
        (1, [["with_trainer.py", "--deepspeed", str(EXAMPLES / "ds_config.json")]]),
        (2, [["with_accelerate.py"]]),
        (1, [["with_lightning.py"]]),
        (2, [["from_deepspeed.py"]]),
    ],
)
def test_an_example_trains_and_saves(ranks, commands, tiny_model, tmp_path):
    spawn(run_example, ranks, None, commands=commands, model=tiny_model, folder=tmp_path)
    assert 1 <= (EXAMPLES / commands[0][0]).read_text().count("# Was: ") <= 3
