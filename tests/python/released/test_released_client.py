"""The release's own client, built from its commit, trains against today's servers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from stored import ROOT

import farstep
from servers import TIED_TO_PARENT, addresses, run_command
from tensors import assert_identical

RELEASE = "4bbd409"


@pytest.fixture(scope="module")
def released_package():
    """The folder to import it from. The first use on a machine compiles it."""
    lookup = ("-C", ROOT, "cat-file", "-e", f"{RELEASE}^{{commit}}")
    if not shutil.which("git") or run_command(*lookup, program=("git",)).returncode != 0:
        pytest.skip(f"this checkout lacks the released commit {RELEASE}; git fetch --unshallow")
    build = [*TIED_TO_PARENT, ROOT / "tools/build_release.sh", RELEASE, sys.executable]
    return Path(subprocess.check_output(build, text=True).strip()) / "client/python"


# The limit leaves the fixture's build out.
@pytest.mark.timeout(300, func_only=True)
@pytest.mark.parametrize("transport_name", ["grpc", "shm"])
def test_it_gets_the_same_bits_as_the_current_client(
    transport_name, released_package, start_server, tmp_path
):
    servers = [start_server(), start_server()]

    def run(name, package):
        folder = tmp_path / name
        folder.mkdir()
        env = {
            "PYTHONPATH": str(package),
            "FARSTEP_SERVERS": ",".join(addresses(servers)),
            "FARSTEP_TRANSPORT": transport_name,
            "FARSTEP_TIMELINE": str(folder / "timeline.json"),
        }
        trainer = Path(__file__).with_name("trainer.py")
        result = run_command(trainer, folder, program=(sys.executable,), env=env)
        assert result.returncode == 0, result.stderr
        assert (folder / "timeline.json").stat().st_size > 0
        seen = torch.load(folder / "seen.pt")
        assert Path(seen["package"]).is_relative_to(package)
        jobs = [job for server in seen["status"]["servers"] for job in server["jobs"]]
        assert [job["transports"] for job in jobs] == [[transport_name]] * 2
        assert (seen["resumed"], seen["fenced"], seen["moved"] > 0) == ((True, b"kept"), True, True)
        assert [step for step, *_ in seen["reports"]] == [1, 1, 2, 3, 4, 5, 6]
        for moment in ("taken over", "loaded"):
            assert_identical(seen["states"][moment], seen["states"]["saved"])
        return seen

    old, new = run("old", released_package), run("new", Path(farstep.__file__).parents[1])
    # As text, because the norm of the skipped step is NaN.
    assert json.dumps(old["reports"]) == json.dumps(new["reports"])
    for moment, state in old["states"].items():
        assert_identical(state, new["states"][moment])


@pytest.mark.timeout(300, func_only=True)
def test_it_streams_frozen_weights_and_the_current_client_takes_its_job_over(
    released_package, start_server
):
    servers = ",".join(addresses([start_server(), start_server()]))

    def losses(package, job, first_step):
        env = {"PYTHONPATH": str(package), "FARSTEP_SERVERS": servers}
        streamer = Path(__file__).with_name("streamer.py")
        result = run_command(streamer, job, str(first_step), program=(sys.executable,), env=env)
        assert result.returncode == 0, result.stderr
        seen = json.loads(result.stdout)
        assert Path(seen["package"]).is_relative_to(package)
        return seen["losses"]

    current = Path(farstep.__file__).parents[1]
    assert losses(released_package, "old", 0) == losses(current, "new", 0)
    assert losses(current, "old", 2) == losses(current, "new", 2)
