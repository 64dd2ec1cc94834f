from contextlib import ExitStack

import pytest
from replicated import Cluster, Run


@pytest.fixture
def cluster():
    servers = Cluster()
    yield servers
    for server in servers:
        server.kill()


@pytest.fixture
def start_run(cluster, start_server):
    """Makes Runs, which close before their servers stop."""
    with ExitStack() as stack:

        def start(*args, **options):
            run = Run(*args, **options)
            stack.callback(run.optimizer.close)
            return run

        yield start
