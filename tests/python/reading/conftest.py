import uuid
from contextlib import ExitStack

import pytest
from published import Job

from servers import addresses


@pytest.fixture
def start_job(three_servers, start_server):
    """Starts named jobs, and deletes them afterwards, before the test's own servers stop."""
    with ExitStack() as stack:

        def start(model=None, servers=three_servers, **options):
            job = Job(f"read-{uuid.uuid4().hex[:8]}", addresses(servers), model, **options)
            stack.callback(job.close)
            return job

        yield start
