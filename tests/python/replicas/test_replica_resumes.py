"""Resumes of a job that has replicas, or gains them."""

import os
import signal

import pytest
from replicated import Run

import farstep
from ranks.launch import context
from servers import PATIENCE


def die_with(pid, servers):
    def die():
        os.kill(pid, signal.SIGKILL)
        signal.raise_signal(signal.SIGKILL)

    run = Run(servers, overlap=True)
    run.train(3)
    run.train(fault=die)


def test_a_trainer_and_the_first_server_die_together(cluster, start_run):
    servers = cluster.start(3)
    trainer = context.Process(target=die_with, args=(cluster[0].pid, servers), daemon=True)
    trainer.start()
    trainer.join(2 * PATIENCE)
    assert trainer.exitcode == -signal.SIGKILL
    heir = start_run(servers, resume=True)
    assert (heir.steps, heir.optimizer.servers) == (3, servers[1:])
    heir.train(2)
    heir.assert_undisturbed()


def abandon(run, steps):
    run.train(steps)
    run.optimizer.close()


def test_a_lone_copy_is_refused_without_proof_that_it_is_the_newest(cluster, start_run):
    servers = cluster.start(2)
    abandon(start_run(servers), 2)
    cluster[0].kill()
    cluster.restart(0)
    with pytest.raises(farstep.UnavailableError, match=f"farstep job confirm.*{servers[1]}"):
        start_run(servers, resume="auto")
    assert [[job["step"] for job in server.jobs()] for server in cluster] == [[], [2]]


def test_the_checkpoint_folder_is_that_proof(cluster, start_run, tmp_path):
    servers = cluster.start(2)
    abandon(start_run(servers, checkpoint=tmp_path), 2)
    cluster[0].kill()
    heir = start_run(servers, checkpoint=tmp_path, resume=True)
    assert (heir.steps, heir.optimizer.restored_from) == (2, None)
    heir.train()
    heir.assert_undisturbed()


def test_a_job_that_has_lost_both_copies_goes_back_to_its_checkpoint(cluster, start_run, tmp_path):
    servers = cluster.start(2)
    run = start_run(servers, checkpoint=tmp_path)
    run.train(2)
    run.optimizer.save()
    run.train()
    for server in cluster:
        server.kill()
    for index in range(2):
        cluster.restart(index)
    with pytest.raises(farstep.JobLostError):
        run.train()
    heir = start_run(servers, checkpoint=tmp_path, resume=True)
    assert heir.steps == 2
    assert heir.optimizer.restored_from.startswith(str(tmp_path))
    heir.train(fault=cluster[0].kill)
    heir.assert_undisturbed()


def test_a_job_gains_replicas_when_it_is_resumed_and_then_keeps_them(cluster, start_run):
    servers = cluster.start(2)
    abandon(start_run(servers, replicas=1), 2)
    second = start_run(servers, resume=True)
    second.rebuild(servers)
    abandon(second, 1)
    third = start_run(servers, resume=True, replicas=1)
    third.train(fault=cluster[0].kill)
    assert third.steps == second.steps + 1 > 3
    third.assert_undisturbed()
