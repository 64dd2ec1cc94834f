"""`farstep job`, `status`, `doctor` and `plan` with replicas."""

import json
import re

import pytest
import torch
from replica_commands import (
    BRIEFLY,
    beside,
    cluster_fixture,  # noqa: F401
    error_of,
    listed,
    outdate,
    output_of,
    share_on,
    start_run_fixture,  # noqa: F401
)
from safetensors.torch import load_file
from test_monitoring import figures
from test_plan import GB, plan

import farstep
from replicas.replicated import SIZES
from servers import CHUNK, run_command
from tensors import ones, step_with

STATE_BYTES = 12 * sum(SIZES)


def job(verb, servers, *words):
    return ("job", verb, listed(servers), BRIEFLY, "run", *words)


def test_a_lone_copy_is_confirmed_only_without_trainers_and_then_resumes(
    cluster, start_run, tmp_path
):
    servers = cluster.start(2)
    run = start_run(servers)
    assert "has trainers" in error_of(run_command(*job("confirm", servers)))
    run.train()
    run.optimizer.close()
    cluster[0].kill()
    cluster.restart(0)

    text = output_of(run_command("status", listed(servers)))
    assert re.search(r"\nrun +degraded +unknown +-\n", text), text
    assert f"{servers[0]} has restarted empty, and the job still counts on it" in text
    assert "job 'run' is degraded" in run_command("doctor", listed(servers)).stdout
    assert "job confirm" in error_of(run_command(*job("save", servers, tmp_path)))
    with pytest.raises(farstep.Error, match="farstep job confirm"):
        start_run(servers, resume=True)

    said = output_of(run_command(*job("confirm", servers[1:])))
    assert said == f"job 'run' is at step 3 on {servers[1]}, and has given up on {servers[0]}\n"
    assert share_on(servers[1])["redundancy"] == {
        "health": "degraded",
        "unreplicated_bytes": STATE_BYTES,
        "given_up": [servers[0]],
        "missing": [],
        "obstacle": "",
    }
    start_run(servers, resume=True).assert_undisturbed()


def test_a_lone_copy_is_saved_if_the_checkpoint_folder_shows_it_to_be_the_newest(
    cluster, start_run, tmp_path
):
    servers = cluster.start(2)
    start_run(servers, checkpoint=tmp_path / "series").optimizer.close()
    cluster[0].kill()
    cluster.restart(0)
    assert "saved step 2" in output_of(run_command(*job("save", servers, tmp_path / "now")))
    with (
        farstep.Reader(servers, job="run") as reader,
        pytest.raises(farstep.JobLostError, match="resume the job"),
    ):
        reader.snapshot()


def test_a_job_without_replicas_has_nothing_to_confirm(cluster, start_run):
    servers = cluster.start(1)
    start_run(servers, replicas=1).optimizer.close()
    assert "has no replicas" in error_of(run_command(*job("confirm", servers)))
    assert (share_on(servers[0])["replicas"], share_on(servers[0])["redundancy"]) == (1, None)


def test_a_job_whose_first_server_is_dead_is_exported_moved_and_removed(
    cluster, start_run, tmp_path
):
    servers = cluster.start(5)
    run = start_run(servers[:3])
    cluster[0].kill()
    run.rebuild(servers[1:3])
    output_of(run_command(*job("export", servers[:2], tmp_path / "model")))
    torch.testing.assert_close(
        load_file(tmp_path / "model/model.safetensors"), run.state()[0], rtol=0, atol=0
    )
    # Whichever server carries the request leaves with the move.
    output_of(beside(run, *job("move", servers[1:2], "--to", ",".join(servers[3:]))))
    assert run.optimizer.servers == servers[3:]
    output_of(beside(run, *job("move", servers[3:], "--to", ",".join(servers[2:]))))
    assert sorted(run.optimizer.servers) == sorted(servers[2:])
    assert "two servers" in error_of(beside(run, *job("move", servers[3:], "--to", servers[3])))
    run.assert_undisturbed()
    run.optimizer.close()
    said = output_of(run_command(*job("rm", [servers[0], servers[3]])))
    assert f"{servers[0]} does not answer" in said
    assert [server.jobs() for server in cluster[1:]] == [[]] * 4


def test_an_outdated_share_is_shown_passed_over_and_drained(cluster, start_run, tmp_path):
    servers = cluster.start(3)
    run = start_run(servers)
    outdate(cluster, 0, run)
    share = share_on(servers[0])
    assert (share["outdated"], share["step"]) == (True, 2)
    text = output_of(run_command("status", listed(servers)))
    assert re.search(rf"\nrun +\w+ +{run.steps} +{len(SIZES)} +{sum(SIZES)} ", text), text
    assert re.search(rf"\nrun +redundant +0 B +{servers[0]}\n", text), text
    assert f"{servers[0]} has an outdated share" in text
    saved = f"saved step {run.steps} "
    assert saved in output_of(run_command(*job("save", servers[:1], tmp_path / "beside")))
    assert "outdated share" in run_command("drain", servers[0]).stderr
    assert cluster[0].jobs() == []
    cluster[0].kill()
    every_job = ("job", "save", listed(servers), BRIEFLY, "--to", tmp_path, "--stop-trainers")
    assert saved in output_of(run_command(*every_job))
    start_run(servers, resume=True).assert_undisturbed()


def test_the_metrics_count_copies_and_each_gradient_once(cluster, start_run):
    servers = cluster.start(3, "--metrics-listen=127.0.0.1:0")
    for server in cluster:
        server.metrics = server.process.stdout.readline().split()[-1]

    def reported(name, among=cluster):
        return [figures(server)[name] for server in among]

    run = start_run(servers)
    assert sum(reported("job_parameters")) == sum(SIZES)
    assert sum(reported("job_pushed_bytes_total")) == 2 * 2 * sum(SIZES)
    assert sum(reported("job_forwarded_bytes_total")) == 2 * 2 * sum(SIZES)
    assert (reported("job_replicas"), reported("job_servers")) == ([2] * 3, [3] * 3)
    assert reported("job_unreplicated_bytes") == reported("job_fetched_bytes_total") == [0] * 3
    for server in servers[:2]:
        output_of(beside(run, "drain", server, "--degrade"))
    assert reported("draining") == [1, 1, 0]
    last = figures(cluster[2])
    assert (last["job_servers"], last["job_servers_given_up_total"]) == (1, 2)
    assert last["job_unreplicated_bytes"] == STATE_BYTES
    assert last["job_fetched_bytes_total"] > 0


def test_the_doctor_says_what_replicas_would_outlast(start_server):
    def findings(*servers):
        result = run_command("doctor", listed(each.address for each in servers), "--json")
        return " ".join(finding["text"] for finding in json.loads(result.stdout)["findings"])

    a, b, c = (start_server(f"--failure-domain={name}") for name in ("one", "one", "two"))
    assert "replicas" not in findings(a)
    assert "on one host, so replicas=2" in findings(a, b)
    assert "on 2 hosts, so replicas=2" in findings(a, b, c)


@pytest.mark.parametrize("extra", [False, True])
def test_the_planned_state_just_holds_both_copies(adamw, start_server, extra):
    planned = plan(3 * CHUNK, "--replicas=2", *["--early-weights", "--publish"] * extra)
    budget = planned["memory"]["server_state"]
    servers = [start_server(memory=str(budget)) for _ in range(planned["servers"]["count"])]
    options = {"job": "run", "replicas": 2, "early_weights": extra}
    options |= {"publish_every": 1} if extra else {}
    step_with(adamw([ones(3 * CHUNK)], servers=[s.address for s in servers], **options), 1)
    assert [server.status()["memory_used"] > 0.99 * budget for server in servers] == [True] * 2


def test_replicas_double_the_servers_work_and_leave_the_trainers_alone():
    def both(*flags):
        return (plan("70B", "--step-time=20", *flags, f"--replicas={n}") for n in (1, 2))

    one, two = both("--server-count=4", "--server-memory=256GiB", "--server-spill=10TB")
    assert two["memory"]["server_disk"] > one["memory"]["server_disk"] == 0
    one, two = both("--server-count=4")
    assert two["memory"]["server_state"] == pytest.approx(2 * one["memory"]["server_state"], 1e-4)
    assert two["seconds"]["update"] == 2 * one["seconds"]["update"]
    assert two["seconds"]["push"] == one["seconds"]["push"]
    assert (one["forwarded_bytes"], two["forwarded_bytes"]) == (0, 140 * GB)
    assert two["checkpoint_bytes"] == one["checkpoint_bytes"]
    one, two = both("--server-count=4", "--server-link=10Gb/s")
    assert two["seconds"]["push"] == pytest.approx(2 * one["seconds"]["push"])
    assert two["seconds"]["pull"] == one["seconds"]["pull"]

    text = output_of(run_command("plan", "70B", "--replicas=2"))
    assert all(part in text for part in ("Use 4 servers", "replicas=2", "With one more")), text
    assert "at least 2" in error_of(run_command("plan", "1B", "--replicas=2", "--server-count=1"))
