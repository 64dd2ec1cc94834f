"""`farstep run` itself: its arguments, and that a script finds all as plain Python has it."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from farstep._run.arguments import parse
from servers import run_command

LOOKS_AROUND = """
import json, os, subprocess, sys
import __main__, sitecustomize

child = "import sys, sitecustomize as site; print(site.MARK, {'torch', 'farstep'} & {*sys.modules})"
print(json.dumps({
    "argv": sys.argv,
    "path": sys.path,
    "names": sorted(globals()),
    "main": [__name__, __file__, __package__, __spec__ and __spec__.name],
    "is main": vars(__main__) is globals(),
    "imported": sorted({"torch", "farstep"} & {*sys.modules}),
    "variables": sorted({*os.environ} - {"FARSTEP_RUN"}),
    "site": sitecustomize.MARK,
    "child": subprocess.check_output([sys.executable, "-c", child], text=True),
}))
raise SystemExit(3)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current one. The command's own files would be left in its `tmp`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path


@pytest.mark.parametrize("start", [["my code/look.py"], ["-m", "my code.look"]])
def test_the_script_sees_what_it_would_and_keeps_its_status(start, folder, monkeypatch):
    for name, text in {"my code/look.py": LOOKS_AROUND, "site/sitecustomize.py": "MARK=7"}.items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
    words = [*start, "--job", "$(x) y", "--", "-m", "", "--help"]
    plain = run_command(*words, program=(sys.executable,))
    ours = run_command("run", "--timeout", "5", *words)
    assert (ours.returncode, ours.stderr) == (plain.returncode, plain.stderr) == (3, "")
    assert json.loads(ours.stdout) == json.loads(plain.stdout)
    assert json.loads(ours.stdout)["child"] == "7 set()\n"
    assert not list(folder.glob("tmp/farstep*"))


def test_a_script_that_trains_nothing_fails_and_loses_no_output(folder):
    (folder / "idle.py").write_text("log = open('log', 'w'); log.write('kept'); print('said')")
    (folder / "start.py").write_text(
        "import os, sys; os.execl(sys.executable, sys.executable, 'idle.py')"
    )
    result = run_command("run", "start.py")
    assert (result.returncode, result.stdout, Path("log").read_text()) == (1, "said\n", "kept")
    assert result.stderr.count("nothing was taken over") == 1
    assert not list(folder.glob("tmp/farstep*"))


def test_the_script_is_the_commands_own_process_and_dies_of_its_signals(folder):
    (folder / "stop.py").write_text("""
import os, signal
print(os.getppid())
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
signal.raise_signal(signal.SIGINT)
""")
    result = run_command("run", "stop.py")
    assert (result.returncode, result.stdout) == (-signal.SIGINT, f"{os.getpid()}\n")
    assert result.stderr.endswith("KeyboardInterrupt\n")


def test_options_are_those_of_the_integrations(folder):
    words = (
        "--servers=a:1,b:2 --job j --resume auto --spill disk --no-overlap --delta no -mtrain -x"
    )
    assert parse(words.split()) == (
        {"servers": ["a:1", "b:2"], "job": "j", "resume": "auto", "spill": str(folder / "disk")}
        | {"overlap": False, "delta": False},
        False,
        ["-m", "train", "-x"],
    )
    assert parse(["--gradients", "int4", "-mtrain"]).options == {"gradients": "int4"}
    words = ["--moments", "int8", "--average", "0.99", "-mtrain"]
    assert parse(words).options == {"moments": "int8", "average": 0.99}
    assert parse(["--early-weights", "-mtrain"]).options == {"early_weights": True}


def test_a_command_of_the_environment_is_found_unless_a_script_has_its_name(folder):
    command = [str(Path(sys.executable).with_name("pytest"))]
    assert parse(["pytest"]).words == command
    (folder / "pytest").mkdir()
    assert parse(["pytest"]).words == command
    (folder / "pytest/__main__.py").touch()
    assert parse(["pytest"]).words == ["pytest"]


@pytest.mark.parametrize("rank", ["--local_rank=1", "--local-rank=1"])
@pytest.mark.parametrize("script", [["-m", "train"], [__file__]])
def test_the_rank_that_a_launcher_puts_first_is_the_scripts(rank, script):
    found = parse([rank, "--timeout", "5", *script, "-x"])
    assert found == ({"timeout": 5}, False, [*script, rank, "-x"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name a script"),
        ("--job j -m", "name a script"),
        ("--job", "expected one argument"),
        ("absent.py", "'absent.py' is neither a file nor a command"),
        ("sh", "nor a command that is written in Python"),
        ("--serv a:1 -m train", "unrecognized arguments: --serv"),
        ("--resume train.py", "must be auto, yes or no, not 'train.py'"),
        ("--resume auto -m train", "pass --job"),
        ("--job j -m train", "pass --servers"),
        ("--device-memory lots -m train", "--device-memory: it must be bytes, or a size"),
        ("--accumulate-on disk -m train", "--accumulate-on: .* not 'disk'"),
        ("--gradients int2 -m train", "--gradients: .* not 'int2'"),
        ("--moments int4 -m train", "--moments: .* not 'int4'"),
        ("--average 2 -m train", "--average: .* from 0 to 1"),
        ("--timeout nan -m train", "--timeout: it must be a number that is above 0"),
    ],
)
def test_a_mistake_is_named_before_the_script_starts(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(words.split())
    assert re.search(message, capsys.readouterr().err)
