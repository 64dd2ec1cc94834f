"""The program that runs the GPU bundle's stages."""

import os
import sys
from pathlib import Path

import pytest

from servers import run_command

TOOLS = Path(__file__).resolve().parents[3] / "tools"
# The stage's grandchild is in a session of its own, as torchrun's workers are.
STAGE = "setsid sh -c 'sleep 600 >&- 2>&- & echo $!'; sleep {}"


@pytest.mark.parametrize(("seconds", "passed"), [(0, True), (600, False)])
def test_a_stage_leaves_no_process_behind(seconds, passed):
    command = ["sh", "-c", STAGE.format(seconds)]
    script = f"import os, run_gpu_bundle as b; print(b.passes({command}, 3, dict(os.environ)))"
    result = run_command("-c", script, program=[sys.executable], env={"PYTHONPATH": str(TOOLS)})
    grandchild, *_, outcome = result.stdout.splitlines()
    assert outcome == str(passed)
    with pytest.raises(ProcessLookupError):
        os.kill(int(grandchild), 0)
