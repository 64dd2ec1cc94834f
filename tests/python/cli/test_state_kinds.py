"""The command shows, moves, saves and checks jobs with other state than fp32 Adam's."""

import json

import pytest
import torch
from state_kinds import Kind

from servers import CHUNK, addresses, run_command, status, wait_until
from tensors import randn, randomize_gradients, snapshot, step_with


def command(*words):
    result = run_command(*words)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "kind",
    [Kind("amsgrad", average=True), Kind("lion", "int8"), Kind("sgd"), Kind("adagrad", "bf16")],
    ids=str,
)
def test_an_idle_job_is_shown_moved_saved_and_removed(kind, adamw, three_servers, tmp_path):
    first, *others = addresses(three_servers)
    p, options = randn(CHUNK + 259), {"job": "kinds", **kind.options}
    optimizer = adamw([("p", p)], servers=first, **options)
    randomize_gradients([p])
    optimizer.step()
    expected = snapshot(optimizer)
    optimizer.close()

    def job():
        (found,) = [job for job in status(three_servers)[0]["jobs"] if job["name"] == "kinds"]
        return found

    wait_until(lambda: job()["ranks_attached"] == 0, "the trainer has left")
    assert job()["layouts"] == [str(kind)]
    command("job", "move", "kinds", "--servers", first, "--to", ",".join(others))
    there = ("--servers", ",".join(others))
    assert f"  {kind}\n" in command("status", *there)
    wait_until(
        lambda: run_command("job", "save", "kinds", *there, "--to", tmp_path).returncode == 0,
        "the job is saved",
    )
    command("job", "rm", "kinds", *there)
    run_command("job", "rm", "kinds", "--servers", first)  # Forgets where it went.

    report = json.loads(command("checkpoint", "inspect", tmp_path / "kinds", "--json"))
    (tensor,) = report["tensors"]
    assert (report["format"], tensor["rule"], tensor["moments"], tensor["average"]) == (2, *kind)
    assert f" ({kind})  p\n" in command("checkpoint", "inspect", tmp_path / "kinds")
    assert "is whole" in command("checkpoint", "verify", tmp_path / "kinds")
    heir = adamw([("p", randn(CHUNK + 259))], **kind.options)
    heir.load(report["folder"])
    torch.testing.assert_close(snapshot(heir), expected, rtol=0, atol=0)


def test_status_lists_each_kind_of_a_job_once(adamw, layouts):
    groups = [{"params": [randn(3)], "moments": moments} for moments in ("int8", "fp32", "int8")]
    step_with(adamw(groups, servers=layouts["three_servers"]), 1)
    text = command("status", "--servers", ",".join(layouts["three_servers"]))
    assert "  adam; adam, int8 moments\n" in text
