"""Commands that run beside a job with replicas."""

import json
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

from replicas.replicated import Cluster, Run
from servers import PATIENCE, TIED_TO_PARENT, run_command

# How long a command waits for a server that is dead.
BRIEFLY = "--timeout=0.6"


@pytest.fixture(name="cluster")
def cluster_fixture():
    servers = Cluster()
    yield servers
    for server in servers:
        server.kill()


@pytest.fixture(name="start_run")
def start_run_fixture(cluster):
    """Starts runs that have taken two steps, and closes them before their servers stop."""
    with ExitStack() as stack:

        def start(servers, **options):
            run = Run(servers, **options)
            stack.callback(run.optimizer.close)
            run.train(2)
            return run

        yield start


def listed(servers):
    return "--servers=" + ",".join(servers)


@contextmanager
def started(*words):
    command = [*TIED_TO_PARENT, "farstep", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def beside(run, *words):
    """Trains for as long as the command runs."""
    deadline = time.monotonic() + PATIENCE
    with started(*words) as process:
        while process.poll() is None:
            assert time.monotonic() < deadline, f"gave up waiting for {words}"
            run.train()
            time.sleep(0.05)
        return subprocess.CompletedProcess(words, process.returncode, *process.communicate())


def output_of(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def error_of(result):
    assert result.returncode == 1, result.stdout + result.stderr
    return result.stderr


def share_on(server):
    report = output_of(run_command("status", listed([server]), "--json", BRIEFLY))
    (share,) = json.loads(report)["servers"][0]["jobs"]
    return share


def outdate(cluster, index, run):
    """Leaves that server with a share that the job has gone on without, and closes the job."""
    cluster[index].pause()
    run.rebuild([server.address for server in cluster if server is not cluster[index]])
    run.optimizer.close()
    cluster[index].resume()
