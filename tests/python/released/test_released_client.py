"""The release's own client, built from its commit, trains against today's servers.

tools/build_release.sh builds the release once, into ~/.cache/farstep/released-4bbd409. In a shallow
clone these tests are skipped.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import rare_changes
import torch
from stored import ROOT

import farstep
from reference import assert_equal, optimizer_of, whole_state
from servers import TIED_TO_PARENT, addresses, run_command
from tensors import assert_identical, ones, step_with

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


@pytest.mark.timeout(300, func_only=True)
def test_it_gets_bitmap_deltas_after_taking_over_from_one_that_got_sparse_ones(
    released_package, start_server
):
    address = start_server().address
    assert max(rare_changes.shares_pulled(address)) < 1 / 50
    env = {"PYTHONPATH": str(released_package)}
    result = run_command(rare_changes.__file__, address, program=(sys.executable,), env=env)
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)
    assert Path(seen["package"]).is_relative_to(released_package)
    assert [1 / 16 < share < 1 / 12 for share in seen["shares"]] == [True, True], seen


# What the release has no state for, and the word for it.
NEW_KINDS = [
    ("lion", {}, "lion"),
    ("sgd", {}, "sgd"),
    ("momentum", {}, "sgd"),
    ("adagrad", {}, "adagrad"),
    ("amsgrad", {}, "amsgrad"),
    ("adam", {"moments": "bf16"}, "bf16"),
    ("adam", {"moments": "int8"}, "int8"),
    ("adam", {"average": 0.9}, "average"),
]

TAKE_OVER = """
import sys, torch, farstep

for job in sys.argv[2:]:
    weight = torch.nn.Parameter(torch.ones(5, dtype=torch.bfloat16))
    try:
        heir = farstep.AdamW([weight], servers=sys.argv[1], job=job, resume=True, timeout=20)
        print("took", heir.user_state)
    except farstep.Error as error:
        print("refused", repr(str(error)))
"""


@pytest.mark.timeout(300, func_only=True)
def test_it_cannot_take_over_a_job_whose_state_it_does_not_know(released_package, start_server):
    address, expected = start_server().address, []
    jobs = [f"job {index}" for index in range(len(NEW_KINDS))]
    for job, (rule, options, _) in zip(jobs, NEW_KINDS, strict=True):
        with optimizer_of(rule, [ones(5)], servers=address, job=job, **options) as optimizer:
            step_with(optimizer, 1)
            expected.append(whole_state(optimizer))
    env = {"PYTHONPATH": str(released_package)}
    result = run_command("-c", TAKE_OVER, address, *jobs, program=(sys.executable,), env=env)
    assert result.stdout.count("refused") == len(jobs), result.stdout + result.stderr
    for job, (rule, options, _), state in zip(jobs, NEW_KINDS, expected, strict=True):
        with optimizer_of(
            rule, [ones(5)], servers=address, job=job, resume=True, **options
        ) as heir:
            assert_equal(whole_state(heir), state)


@pytest.mark.timeout(300, func_only=True)
def test_it_takes_over_a_job_on_several_servers_unless_that_has_replicas(
    released_package, start_server
):
    servers = addresses([start_server() for _ in range(3)])
    for replicas in (1, 2):
        options = {"servers": servers, "job": f"{replicas} copies", "replicas": replicas}
        with farstep.AdamW([ones(5)], **options) as optimizer:
            optimizer.user_state = b"kept"
            step_with(optimizer, 1)
            expected = whole_state(optimizer)
    words = "-c", TAKE_OVER, ",".join(reversed(servers)), "1 copies", "2 copies"
    env = {"PYTHONPATH": str(released_package)}
    result = run_command(*words, program=(sys.executable,), env=env)
    assert re.fullmatch("took b'kept'\nrefused .*replicas.*\n", result.stdout), result
    with farstep.AdamW([ones(5)], resume=True, **options) as heir:
        assert_equal(whole_state(heir), expected)


@pytest.mark.timeout(300, func_only=True)
def test_its_server_refuses_each_new_kind_of_state_by_name(released_package, start_server):
    program = released_package.parents[1] / "build/bin/farstep"
    server = start_server(program=(program,))
    for rule, options, word in NEW_KINDS:
        with pytest.raises(farstep.UsageError, match=f"(?i){word}"):
            optimizer_of(rule, [ones(5)], servers=server.address, job="new", **options)
    assert server.jobs() == []
