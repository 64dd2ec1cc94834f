"""Every link and path in the manual, and every page that a source file names, exists."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", *MANUAL, *sorted((ROOT / "deploy").rglob("README.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_exist(page):
    links = re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))
    assert [link for link in links if not exists(link, page)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\((docs/[^)]+)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == MANUAL


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_into_the_repository_exist(page):
    folders = (
        "bench|checkpoint|cli|client|cmake|common|deploy|examples|include|kernels|proto|server|"
        "tests|tools"
    )
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w./-]*[\w/]", page.read_text())
    modules = re.findall(r"(?:`|^farstep/)(_\w+/[\w.]*)", page.read_text(), re.MULTILINE)
    paths += [f"client/python/farstep/{module}" for module in modules]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_pages_that_sources_name_exist():
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    # The Debian package installs the pages in a folder of its own.
    pattern = r"(docs|doc/farstep-server)/[a-z-]+\.md(#[a-z0-9-]+)?"
    search = ["git", "grep", "-I", "--only-matching", "--extended-regexp", pattern]
    found = subprocess.run(search, cwd=ROOT, capture_output=True, text=True, check=True)
    mentions = found.stdout.splitlines()  # Each is FILE:LINK.
    index = ROOT / "docs/reference.md"
    assert [line for line in mentions if not exists(line.rpartition("/")[2], index)] == []
