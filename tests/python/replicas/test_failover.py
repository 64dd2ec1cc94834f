"""Servers die or hang under a trainer that goes on, against the same training without faults."""

import functools
import os
import signal

import pytest
import torch.distributed as dist
from replicated import Model, Run, is_redundant_on

import farstep
from ranks.launch import launch
from reference import assert_equal, whole_state
from servers import CHUNK, run_command


def without(servers, index):
    return servers[:index] + servers[index + 1 :]


@pytest.mark.parametrize(("overlap", "transport_name"), [(False, "shm"), (True, "grpc")])
def test_each_server_is_killed_in_turn_and_rebuilt_once_it_has_restarted(
    cluster, start_run, overlap, transport_name
):
    servers = cluster.start(3)
    run = start_run(servers, overlap=overlap, transport=transport_name)
    run.train(2)
    for index in range(3):
        run.train(fault=cluster[index].kill)
        assert sorted(run.optimizer.servers) == sorted(without(servers, index))
        cluster.restart(index)
        run.rebuild(servers)
    run.assert_undisturbed()


@pytest.mark.parametrize(("overlap", "transport_name"), [(False, "grpc"), (True, "shm")])
def test_each_server_hangs_in_turn_and_its_stale_state_is_never_used(
    cluster, start_run, overlap, transport_name
):
    servers = cluster.start(2)
    run = start_run(servers, overlap=overlap, transport=transport_name, delta=True)
    run.train(2)
    for index in range(2):
        run.train(fault=cluster[index].pause)
        run.train(2)
        assert run.optimizer.servers == without(servers, index)
        cluster[index].resume()
        run.rebuild(servers)
    run.assert_undisturbed()


def test_copies_are_rebuilt_on_a_spare_and_then_on_the_survivors(cluster, start_run):
    servers = cluster.start(4)
    run = start_run(servers[:3], spares=servers[3], overlap=True)
    run.train(2)
    assert cluster[3].jobs() == []
    for index in range(2):
        run.train(fault=cluster[index].kill)
        run.rebuild(servers[index + 1 :])
    run.train(fault=cluster[2].kill)
    run.train()
    assert run.optimizer.servers == servers[3:]
    run.assert_undisturbed()


def test_a_move_keeps_both_copies(cluster, start_run):
    servers = cluster.start(4)
    run = start_run(servers[:2], overlap=True)
    run.train(2)
    with pytest.raises(farstep.UsageError, match="at least two servers"):
        run.optimizer.move(servers[2])
    assert run.optimizer.move(servers[2:]) > 0
    assert run.optimizer.servers == servers[2:]
    assert [server.jobs() for server in cluster[:2]] == [[], []]
    run.train(fault=cluster[2].kill)
    run.assert_undisturbed()


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_servers_that_a_job_has_left_point_trainers_and_readers_to_it(
    cluster, start_run, replicas
):
    servers = cluster.start(4)
    first = start_run(servers[:2], publish_every=1)
    first.optimizer.move(servers[2:])
    first.train(2)
    with farstep.Reader(servers[:2], job="run") as reader:
        assert reader.wait(after=first.steps - 1) == first.steps
    run = start_run(servers[:2], resume="auto", replicas=replicas)
    assert (run.steps, run.optimizer.servers) == (first.steps, servers[2:])
    with pytest.raises(farstep.AbortedError):
        first.train()
    run.assert_undisturbed()


def test_the_checkpoint_folder_points_to_a_job_whose_first_servers_have_all_restarted(
    cluster, start_run, tmp_path
):
    servers = cluster.start(4)
    first = start_run(servers[:2], checkpoint=tmp_path)
    first.optimizer.save()
    first.optimizer.move(servers[2:])
    first.train(2)
    first.optimizer.close()
    for index in (0, 1):
        cluster[index].kill()
        cluster.restart(index)
    run = start_run(servers[:2], resume="auto", checkpoint=tmp_path)
    assert (run.steps, run.optimizer.servers) == (first.steps, servers[2:])
    run.assert_undisturbed()


def test_a_job_that_has_moved_out_of_reach_is_not_started_afresh_until_it_is_removed(
    cluster, start_run
):
    servers = cluster.start(4)
    first = start_run(servers[:2])
    first.optimizer.move(servers[2:])
    first.optimizer.close()
    for server in cluster[2:]:
        server.kill()
    with pytest.raises(farstep.UnavailableError, match="has moved"):
        start_run(servers[:2], resume="auto", timeout=1)
    assert (
        "now forgotten"
        in run_command("job", "rm", "run", "--servers", ",".join(servers[:2])).stderr
    )
    assert not start_run(servers[:2], resume="auto").optimizer.resumed


def test_streaming_spill_small_state_a_save_and_a_reader_all_outlast_kills(
    cluster, start_run, tmp_path
):
    def start(servers=None, **options):
        model = Model([CHUNK + 64] * 8)
        model[3].requires_grad_(False)
        return start_run(servers, model, moments="int8", gradients="int8", average=0.9, **options)

    servers = cluster.start(2, f"--spill-dir={tmp_path / 'spill'}", memory="36MiB")
    run, twin = start(servers, publish_every=1), start(overlap=True)
    farstep.stream_weights(run.model, run.optimizer, 10 * CHUNK, device="cpu")

    def catch_up():
        twin.train(run.steps - twin.steps)
        assert_equal(run.optimizer.state_dict()["state"], twin.optimizer.state_dict()["state"])
        assert_equal(dict(run.model.state_dict()), dict(twin.model.state_dict()))
        assert reader.wait(after=run.steps - 1) == run.steps
        trained = {n: p.detach() for n, p in twin.model.named_parameters() if p.requires_grad}
        with reader.snapshot() as snapshot:
            assert_equal(dict(snapshot), trained)

    with farstep.Reader(servers, job="run") as reader:
        run.train(2)
        catch_up()
        assert all(server.jobs()[0]["spilled"] > 0 for server in cluster)
        saved = twin.state()[1]
        save = run.optimizer.save(tmp_path / "saved", wait=False)
        cluster[0].kill()
        run.train()
        save.wait()
        catch_up()
        cluster.restart(0)
        run.rebuild(servers)
        catch_up()
        run.train(fault=cluster[1].kill)
        catch_up()
        assert run.optimizer.servers == servers[:1]
    twin.optimizer.load(tmp_path / "saved")
    assert_equal(whole_state(twin.optimizer), saved)


def outlast_faults(rank, servers, pids):
    def train(run, steps=1, fault=None):
        run.train(steps, fault if rank == 1 else None, shift=rank)

    def agreed(condition):
        answer = [rank == 0 and condition()]
        dist.broadcast_object_list(answer)
        return answer[0]

    run = Run(servers, overlap=True)
    train(run, 2)
    train(run, fault=functools.partial(os.kill, pids[0], signal.SIGKILL))
    while not agreed(lambda: is_redundant_on(servers[1:])):
        train(run)
    train(run, fault=functools.partial(os.kill, pids[1], signal.SIGSTOP))
    train(run)
    assert run.optimizer.servers == servers[2:]
    twin = Run(servers[2:], overlap=True, job=None, replicas=1)
    train(twin, run.steps)
    assert_equal(run.state(), twin.state())
    dist.barrier()


def test_two_nodes_outlast_the_servers_on_which_their_ranks_meet(cluster):
    options = {"servers": cluster.start(3), "pids": [server.pid for server in cluster]}
    outcomes = launch(outlast_faults, [1, 1], fail_fast=True, options=options)
    assert [outcome.trace or outcome.error for outcome in outcomes.values()] == ["", ""]
