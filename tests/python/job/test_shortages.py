"""A trainer that runs out of threads or descriptors gets an error, and neither hangs nor aborts."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from servers import addresses, run_command

PLENTY = 150
CAUSES = {"threads": "cannot start another thread", "descriptors": "too many open files"}


@pytest.mark.parametrize("kind", CAUSES)
@pytest.mark.parametrize(
    ("when", "transport"),
    [("start", ""), ("start", "auto"), ("start", "ucx"), ("open", "auto")],
)
def test_a_shortage_is_an_error_that_names_it(start_server, kind, when, transport):
    if kind == "threads" and os.geteuid() != 0:
        pytest.skip("each trainer needs a user of its own, whose threads are counted")
    servers = [start_server("--ucx", "--threads=1") for _ in range(2 if transport else 0)]
    spares = [*range(6), PLENTY]
    if when == "start" and servers:
        spares += range(64, 92, 4) if (kind, transport) == ("descriptors", "ucx") else []
        spares += range(8, 24, 2)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        result = run_command(
            *(kind, when, transport, folder, ",".join(addresses(servers)), *map(str, spares)),
            program=(sys.executable, Path(__file__).with_name("short_trainer.py")),
        )
    print(result.stdout, result.stderr)
    ends = json.loads(result.stdout)
    assert CAUSES[kind] in ends["0"].lower()
    # A busy host may take longer than the trainers' short timeout.
    assert CAUSES[kind] not in ends[str(PLENTY)].lower()
    for end in ends.values():
        assert end.startswith(("finished", "UnavailableError", "CheckpointError"))


def test_a_stalled_server_is_given_up_without_a_descriptor_to_spare(start_server):
    server = start_server()
    script = (
        "import farstep, os, signal, torch, short_trainer\n"
        "p = torch.nn.Parameter(torch.ones(1 << 24))\n"
        f"optimizer = farstep.AdamW([p], servers='{server.address}', transport='grpc', timeout=3)\n"
        "p.grad = torch.ones_like(p)\n"
        f"os.kill({server.pid}, signal.SIGSTOP)\n"
        "short_trainer.limit('descriptors', 0)\n"
        "try: optimizer.step()\n"
        "except farstep.UnavailableError: os._exit(7)"
    )
    here = ("env", f"--chdir={Path(__file__).parent}", sys.executable)
    result = run_command("-c", script, program=here)
    assert result.returncode == 7, result.stderr
