"""The Python part of docs/reference.md says what the docstrings say."""

import re
import runpy
from pathlib import Path

import farstep

ROOT = Path(__file__).resolve().parents[3]
PAGE = (ROOT / "docs/reference.md").read_text()


def test_the_page_is_up_to_date():
    updated = runpy.run_path(ROOT / "tools/make_reference.py")["updated"]
    assert updated(PAGE) == PAGE, "run `python tools/make_reference.py`"


def test_the_page_has_every_public_name():
    described = set(re.findall(r"^(?:\*\*|- )`farstep\.(\w+)", PAGE, re.MULTILINE))
    assert set(farstep.__all__) <= described, "add it to SECTIONS in tools/make_reference.py"
