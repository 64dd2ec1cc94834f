"""tools/check_layers.py, on a made-up tree."""

import shutil
import sys
from pathlib import Path

import pytest

from servers import run_command

TOOL = Path(__file__).resolve().parents[3] / "tools" / "check_layers.py"
PACKAGE = "client/python/farstep"


def findings(root, files):
    headers = ["server/job/job.h", "server/host/host.h", "client/base/batch.h"]
    for name, text in {**dict.fromkeys(headers, ""), **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "tools").mkdir()
    result = run_command(shutil.copy(TOOL, root / "tools"), program=(sys.executable,))
    assert bool(result.returncode) == bool(result.stderr)
    return result.stderr


def test_a_folder_may_use_those_before_it(tmp_path):
    files = {
        "server/job/job.cc": '#include "server/host/host.h"\n#include "server/job/job.h"',
        f"{PACKAGE}/_job/session.py": "from .. import _native\nfrom .._tensors.boxes import Box",
    }
    assert findings(tmp_path, files) == ""


@pytest.mark.parametrize(
    ("name", "text", "finding"),
    [
        ("server/store/a.cc", '#include "server/job/job.h"', "server/store may not use server/job"),
        ("server/transport/a.h", '#include "server/host/host.h"', "may not use server/host"),
        ("client/device/a.h", '#include "client/base/batch.h"', "may not use client/base"),
        ("client/new/a.h", "", "is in no folder"),
        (f"{PACKAGE}/_job/a.py", "def f():\n  from .._optim import x", "_job may not use _optim"),
        (f"{PACKAGE}/_zero/a.py", "from .. import _overlap", "_zero may not use _overlap"),
        (f"{PACKAGE}/_job/a.py", "import farstep._optim", "_job may not use __init__"),
        (f"{PACKAGE}/_loose.py", "", "is in no folder"),
    ],
)
def test_any_other_use_is_named(tmp_path, name, text, finding):
    found = findings(tmp_path, {name: text})
    assert found.startswith(name)
    assert finding in found
