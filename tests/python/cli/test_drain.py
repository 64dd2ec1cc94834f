"""`farstep drain`, with jobs that train and jobs that do not."""

import signal

import pytest
from replica_commands import (
    BRIEFLY,
    beside,
    cluster_fixture,  # noqa: F401
    error_of,
    listed,
    output_of,
    share_on,
    start_run_fixture,  # noqa: F401
    started,
)

import farstep
from servers import PATIENCE, run_command


@pytest.mark.parametrize(("count", "flags"), [(3, ()), (2, ("--degrade",))])
def test_every_server_is_upgraded_in_turn_while_the_job_trains(cluster, start_run, count, flags):
    servers = cluster.start(count)
    run = start_run(servers)
    for index, server in enumerate(servers):
        assert "is empty" in output_of(beside(run, "drain", server, *flags))
        assert cluster[index].jobs() == []
        cluster[index].kill()
        run.train()
        cluster.restart(index)
    run.rebuild(servers)
    run.assert_undisturbed()


def test_a_server_that_was_drained_to_a_third_is_taken_back(cluster, start_run):
    *servers, third = cluster.start(3)
    run = start_run(servers)
    for index, server in enumerate(servers):
        output_of(beside(run, "drain", server, "--to", third))
        cluster[index].kill()
        cluster.restart(index)
    assert set(run.optimizer.servers) == {servers[0], third}
    run.assert_undisturbed()


def test_every_server_is_upgraded_in_turn_while_the_job_has_no_trainers(cluster, start_run):
    servers = cluster.start(2)
    start_run(servers).optimizer.close()
    assert "--degrade" in error_of(run_command("drain", servers[0]))
    for index, server in enumerate(servers):
        output_of(run_command("drain", server, "--degrade"))
        cluster[index].kill()
        cluster.restart(index)
    run = start_run(servers, resume=True)
    assert run.steps == 4
    run.assert_undisturbed()


def test_an_idle_job_that_has_lost_a_server_gets_two_copies_on_the_rest_and_a_spare(
    cluster, start_run
):
    *servers, spare = cluster.start(4)
    start_run(servers).optimizer.close()
    cluster[0].kill()
    output_of(run_command("drain", servers[1], "--to", spare, BRIEFLY))
    assert share_on(spare)["redundancy"]["health"] == "redundant"
    assert cluster[1].jobs() == []
    run = start_run([spare], resume=True)
    assert run.optimizer.servers == [servers[2], spare]
    assert run.steps == 4
    run.assert_undisturbed()


def test_a_job_with_nowhere_to_go_says_why_and_then_takes_a_server_that_it_is_given(
    cluster, start_run
):
    *servers, spare = cluster.start(3)
    run = start_run(servers)
    error = error_of(beside(run, "drain", servers[0]))
    assert all(part in error for part in ("no other server has room", "--degrade", "--undo"))
    assert "no other server" in share_on(servers[1])["redundancy"]["obstacle"]
    output_of(beside(run, "drain", servers[0], "--to", spare, "--degrade"))
    assert share_on(spare)["redundancy"]["health"] == "redundant"
    assert run.optimizer.servers == [servers[1], spare]
    run.assert_undisturbed()


def test_jobs_without_replicas_are_moved_whether_they_train_or_not(cluster, start_run):
    first, second, spare = cluster.start(3)
    start_run([first], job="idle", replicas=1).optimizer.close()
    run = start_run([first, second], replicas=1)
    # The one that cannot go does not hold up the other.
    assert "job 'idle': it has no other server" in error_of(beside(run, "drain", first))
    assert run.optimizer.servers == [second]
    output_of(run_command("drain", first, "--to", f"{first},{spare}"))
    assert (cluster[0].jobs(), share_on(spare)["name"]) == ([], "idle")
    run.assert_undisturbed()
    start_run([spare], job="idle", replicas=1, resume=True).assert_undisturbed()


def test_trainers_that_take_no_step_are_waited_for_and_not_fenced(cluster, start_run):
    servers = cluster.start(3)
    run = start_run(servers)
    error = error_of(run_command("drain", servers[0], "--wait=1"))
    assert "--wait is over" in error
    with started("drain", servers[0]) as process:
        assert "is left, for its trainers' next steps" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 1
        assert "interrupted" in process.stderr.read()
    run.rebuild(servers[1:])
    run.assert_undisturbed()


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_job_whose_trainers_leave_during_the_drain_is_taken_over(cluster, start_run, replicas):
    servers = cluster.start(3)
    run = start_run(servers, replicas=replicas)
    with started("drain", servers[0]) as process:
        assert any("next step" in line for line in process.stderr)
        run.optimizer.close()
        assert process.wait(PATIENCE) == 0, process.stderr.read()
    start_run(servers[1:], replicas=replicas, resume=True).assert_undisturbed()


def test_a_drained_server_takes_no_job_until_that_is_undone(cluster, start_run):
    (server,) = cluster.start(1)
    output_of(run_command("drain", server))
    assert cluster[0].status()["draining"]
    assert f"{server} (draining)" in output_of(run_command("status", listed([server])))
    assert "--undo" in run_command("doctor", listed([server])).stdout
    with pytest.raises(farstep.Error, match="being drained"):
        start_run([server], replicas=1)
    output_of(run_command("drain", server, "--undo"))
    start_run([server], replicas=1)
    assert "no server of --to takes jobs" in error_of(run_command("drain", server, "--to", server))


def test_mistaken_words_are_refused(dead_address):
    assert "out of reach" in error_of(run_command("drain", dead_address, "--timeout=0.1"))
    assert "--to" in error_of(run_command("drain", dead_address, "--to=nowhere"))
    assert "excludes" in run_command("drain", dead_address, "--undo", "--degrade").stderr
