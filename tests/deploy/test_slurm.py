"""The batch script on a real Slurm, with two GPU nodes and two large-memory nodes."""

import json
import os
import re
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
from hosts import DEPLOY, REPOSITORY, TRAINER, Network, attempt, binds, online, run, wait_until

GPU_NODES, SERVER_NODES = ("gpu1", "gpu2"), ("mem1", "mem2")
# The GPUs are only names: the trainers run on the CPU.
CONFIG = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=/var/lib/slurm
SlurmdSpoolDir=/run
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=bf_interval=1,batch_sched_delay=0
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
NodeName=gpu[1-2] CPUs=2 RealMemory=4000 Gres=gpu:2
NodeName=mem[1-2] CPUs=2 RealMemory=8000
PartitionName=gpu Nodes=gpu[1-2]
PartitionName=bigmem Nodes=mem[1-2]
"""
GPUS = "NodeName=gpu[1-2] Name=gpu File=/dev/null,/dev/zero\n"


class Cluster:
    def __init__(self, network, root):
        self.home = root / "home/with space"
        self.home.mkdir()
        munge = network.folder / "munge"
        munge.mkdir()
        shared = [REPOSITORY, Path(sys.prefix), Path(torch.__file__).parents[1]]
        self._mounts = binds({"/": root, **{path: path for path in shared}})
        self._mounts += ["--tmpfs", "/run", *binds({"/run/munge": munge})]
        self._head = network.add("head")
        self._nodes = [network.add(name, f"{name}-ib") for name in GPU_NODES + SERVER_NODES]

        self._head.start(self._on(self._head, "munged", "--foreground", "--force"))
        wait_until((munge / "munge.socket.2").exists, "munged listens")
        self._head.start(self._on(self._head, "slurmctld", "-D"))
        for node in self._nodes:
            node.start(self._on(node, "slurmd", "-D"))
        self.wait_until_idle()

    def _on(self, host, *command, environment=None):
        return host.command(*command, mounts=self._mounts, environment=environment)

    def run(self, *command, **environment):
        return run(*self._on(self._head, *command, environment=environment))

    def wait_until_idle(self):
        states = self._on(self._head, "sinfo", "--noheader", "--format=%t")
        wait_until(lambda: attempt(*states).stdout == "idle\n", "all nodes are idle")

    def submit(self, *arguments, gpus=1, **environment):
        sbatch = ["env", f"--chdir=/home/{self.home.name}", "sbatch", "--parsable"]
        nodes = f"-p gpu -N 2 --gpus-per-node={gpus} : -p bigmem -N 2".split()
        return self.run(*sbatch, *nodes, DEPLOY / "slurm/train.sbatch", *arguments, **environment)

    def output(self, job):
        path = self.home / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def servers(self):
        """The process ids, on this machine, of the nodes' servers."""
        ids = [
            i for node in self._nodes for i in run("ip", "netns", "pids", node.namespace).split()
        ]
        return [int(i) for i in set(ids) & set(attempt("pgrep", "-x", "farstep").stdout.split())]

    def finish(self, job):
        """Returns the job's exit status, once it has left nothing behind."""
        wait_until(lambda: not self.run("squeue", "--noheader"), "the job ends")
        print(self.output(job))
        assert self.servers() == []
        assert list(self.home.glob(".farstep*")) == []
        return int(re.search(r"ExitCode=(\d+)", self.run("scontrol", "show", "job", f"{job}+0"))[1])


@pytest.fixture(scope="module")
def cluster(bare_system, scratch, tmp_path_factory):
    root = scratch / "cluster"
    run("cp", "--archive", bare_system, root)
    install = "apt-get install -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io"
    run(*online(root, *install.split(), "/opt/farstep.deb", "slurmctld", "slurmd", "slurm-client"))
    (root / "etc/slurm/slurm.conf").write_text(CONFIG)
    # It would look for the version, although no plugin above uses cgroups.
    (root / "etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (root / "etc/slurm/gres.conf").write_text(GPUS)
    with Network(tmp_path_factory.mktemp("slurm")) as network:
        yield Cluster(network, root)


def test_trainers_on_two_nodes_step_on_both_servers(cluster):
    job = cluster.submit(
        TRAINER,
        FARSTEP_NODE_SUFFIX="-ib",
        FARSTEP_SERVE_MEMORY="1.5GiB",
        FARSTEP_SERVE_METRICS_LISTEN="0.0.0.0:9070",
    )
    assert cluster.finish(job) == 0
    report = json.loads(re.search(r"^\{.*\}$", cluster.output(job), re.MULTILINE)[0])
    assert report["ranks"] == 2
    assert [server.split(":")[0] for server in report["servers"]] == ["mem1-ib", "mem2-ib"]
    assert "srun: error" not in cluster.output(job)
    assert len(re.findall(r"^mem\d-ib:.* 1\.5 GiB", cluster.output(job), re.MULTILINE)) == 2


def test_servers_that_cannot_start_are_named_and_no_trainer_runs(cluster):
    job = cluster.submit("--no-python", "touch", "trained", FARSTEP_SERVE_ISA="none")
    assert cluster.finish(job) == 1
    assert "cannot run --isa" in cluster.output(job)
    assert "no server on mem1 mem2" in cluster.output(job)
    assert not (cluster.home / "trained").exists()


def test_a_server_that_hangs_at_its_start_is_given_up(cluster):
    hanging = cluster.home / "farstep"
    hanging.write_text("#!/bin/sh\nexec sleep 1000\n")
    hanging.chmod(0o755)
    job = cluster.submit("train.py", PATH=".:/usr/bin", FARSTEP_START_TIMEOUT="2")
    assert cluster.finish(job) == 1
    assert "took over 2 s" in cluster.output(job)


def test_each_gpu_has_a_rank_and_a_ranks_failure_fails_the_job(cluster):
    job = cluster.submit("--no-python", "sh", "-c", 'echo "one of $WORLD_SIZE"; exit 3', gpus=2)
    # srun reports the highest status, and may have terminated the slower node's torchrun.
    assert cluster.finish(job) in (1, 128 + signal.SIGTERM)
    assert "one of 4" in cluster.output(job)


def test_the_soft_limit_on_locked_memory_is_raised(cluster):
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (32 << 10, before[1]))
    try:
        job = cluster.submit("--no-python", "bash", "-c", 'test "$(ulimit -Sl)" = "$(ulimit -Hl)"')
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
    assert cluster.finish(job) == 0


def test_a_cancellation_and_a_servers_death_end_jobs_that_each_had_a_private_token(cluster):
    tokens = []
    for fault in ("cancellation", "death"):
        job = cluster.submit("--no-python", "sleep", "1000")
        wait_until(lambda job=job: "BUDGET" in cluster.output(job), "the servers answer")
        (private,) = cluster.home.glob(".farstep*")
        assert private.stat().st_mode & 0o077 == 0
        tokens.append((private / "token").read_text())
        first, _ = cluster.servers()
        if fault == "cancellation":
            cluster.run("scancel", job)
        else:
            os.kill(first, signal.SIGKILL)
        cluster.finish(job)
        assert ("CANCELLED" if fault == "cancellation" else "has stopped") in cluster.output(job)
    assert len(set(tokens)) == 2


def test_the_last_step_is_saved_before_the_time_limit(cluster):
    job = cluster.submit(TRAINER, "--job=run", "--stay", FARSTEP_SAVE_TO="ckpt")
    wait_until(lambda: '"ranks": 2' in cluster.output(job), "the trainers have taken a step")
    # Slurm looks at the limits twice a minute, and then sends the signal.
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    assert cluster.finish(job) == 124
    series = f"/home/{cluster.home.name}/ckpt/run"
    cluster.run("farstep", "checkpoint", "verify", series)
    saved = json.loads(cluster.run("farstep", "checkpoint", "inspect", series, "--json"))
    assert (saved["step"], saved["ranks"]) == (1, 2)


def test_a_job_with_nowhere_to_save_says_so_and_uses_its_last_minutes(cluster):
    wait = "echo training; until [ -e done ]; do sleep 0.2; done"
    job = cluster.submit("--no-python", "sh", "-c", wait)
    wait_until(lambda: "training" in cluster.output(job), "the trainers run")
    cluster.run("scancel", "--batch", "--signal=USR1", f"{job}+0")
    (cluster.home / "done").touch()
    assert cluster.finish(job) == 0
    assert "without FARSTEP_SAVE_TO" in cluster.output(job)


def test_with_replicas_training_outlasts_a_servers_death_and_a_drain(cluster):
    job = cluster.submit(TRAINER, "--job=run", "--until=enough", FARSTEP_JOB_REPLICAS="2")
    wait_until(lambda: '"ranks": 2' in cluster.output(job), "the trainers have taken a step")
    os.kill(cluster.servers()[0], signal.SIGKILL)
    wait_until(lambda: "two copies again" in cluster.output(job), "the server has come back")
    assert re.search(r"starting the server on mem\d again", cluster.output(job))
    (private,) = cluster.home.glob(".farstep*")
    drain = f"/home/{cluster.home.name}/{private.name}/drain"
    assert "is empty" in cluster.run(drain, "mem2", "--degrade")
    (cluster.home / "enough").touch()
    assert cluster.finish(job) == 0
    assert "srun: error" not in cluster.output(job)


def test_with_replicas_a_server_that_cannot_start_is_not_tried_again(cluster):
    job = cluster.submit("train.py", FARSTEP_JOB_REPLICAS="2", FARSTEP_SERVE_ISA="none")
    assert cluster.finish(job) == 1
    assert "no server on mem" in cluster.output(job)
