"""Follows docs/tutorial.md as a reader would: saves its files, and types its commands in one shell.

A `python` block is saved under the name in the "Save this as" before it. In a `console` block, a
line that begins with "$ " is a command, and the lines after it are what it prints. Only the ports
are changed, to free ones.
"""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from safetensors.torch import load_file

from servers import TIED_TO_PARENT

PAGE = Path(__file__).resolve().parents[3] / "docs/tutorial.md"
ADDRESS = re.compile(r"127\.0\.0\.1:\d+")
LOSS = re.compile(r"final loss (\d\.\d+)")


def with_free_ports(text):
    with ExitStack() as stack:
        free = {}
        for address in set(ADDRESS.findall(text)):
            holder = stack.enter_context(socket.socket())
            holder.bind(("127.0.0.1", 0))
            free[address] = f"127.0.0.1:{holder.getsockname()[1]}"
    return ADDRESS.sub(lambda match: free[match[0]], text)


def extract(text):
    """Returns the files by name, and each command with the output that the page shows for it."""
    files, commands = {}, []
    for before, language, body in re.findall(r"(.*?)```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            (name,) = re.findall(r"Save\s+this\s+as\s+`(.+?)`", before)
            files[name] = body
        elif language == "console":
            commands += re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", body, re.MULTILINE)
        else:
            assert before.endswith("<!-- not run -->\n"), f"nothing runs this block:\n{body}"
    return files, commands


def run(commands, folder):
    """Stops at the first that fails. Returns what each has printed."""
    lines = [f"exec > {index}.out\n{command}\n" for index, command in enumerate(commands)]
    # `set -e` alone would pass over a failure on the left of `&&`.
    script = "".join(f"{line}test $? = 0\n" for line in lines)
    script = f'python() {{ "{sys.executable}" "$@"; }}\n{script}wait\n'
    log = folder / "errors.log"
    with log.open("w") as errors:
        shell = subprocess.Popen(
            [*TIED_TO_PARENT, "bash", "-exc", script],
            cwd=folder,
            stderr=errors,
            start_new_session=True,
        )
    try:
        assert shell.wait() == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
    return [(folder / f"{index}.out").read_text() for index in range(len(commands))]


def test_the_tutorial_works_as_it_says(tmp_path):
    files, session = extract(with_free_ports(PAGE.read_text()))
    for name, source in files.items():
        (tmp_path / name).write_text(source)
    outputs = run([command for command, _ in session], tmp_path)

    for (command, shown), printed in zip(session, outputs, strict=True):
        if shown:  # The loss's digits depend on the CPU.
            assert LOSS.sub("LOSS", printed) == LOSS.sub("LOSS", shown), command
    embedded, on_servers, recovered = LOSS.findall("".join(outputs))
    assert embedded == on_servers == recovered
    assert float(embedded) < 2 * float(LOSS.search(PAGE.read_text())[1])
    assert len(load_file(tmp_path / "tuned/model.safetensors")) == 4
