"""The range of versions: that the project's files agree on it, and what is said outside it."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import farstep
from farstep._compat.versions import SUPPORTED, check_versions
from servers import run_command

ROOT = Path(__file__).resolve().parents[3]


def pinned(package, files):
    pins = "".join(file.read_text() for file in ROOT.glob(files))
    return set(re.findall(rf"^{package.replace('_', '-')}==(\d+\.\d+)", pins, re.MULTILINE))


@pytest.mark.parametrize("package", SUPPORTED)
def test_the_pins_and_the_extras_have_the_same_versions(package):
    supported = SUPPORTED[package]
    assert pinned(package, "requirements*.txt") == set(supported.tested)
    assert pinned(package, "requirements-oldest.txt") <= {supported.tested[0]}
    declared = rf'"{package.replace("_", "-")}(>=[^"]*)"'
    assert set(re.findall(declared, (ROOT / "pyproject.toml").read_text())) == {supported.range}


@pytest.mark.parametrize(
    ("package", "inside", "outside"),
    [
        ("torch", ["2.8.0a0+git5228986", "2.10.1+cu128", "3.0.0"], ["2.7.1+cpu", "1.13.1"]),
        ("transformers", ["5.6.0", "5.100.0.dev0"], ["4.57.1", "5.5.3", "6.0.0rc1"]),
    ],
)
def test_versions_compare_as_numbers(package, inside, outside, monkeypatch):
    for version in inside:
        monkeypatch.setitem(sys.modules, package, SimpleNamespace(__version__=version))
        check_versions(package)
    for version in outside:
        monkeypatch.setitem(sys.modules, package, SimpleNamespace(__version__=version))
        with pytest.raises(farstep.UsageError, match=re.escape(version)):
            check_versions(package)


def messages(folder, versions, modules):
    """With packages of these versions installed, which fail when they are imported."""
    for package, version in versions.items():
        (folder / f"{package}.py").write_text("raise ImportError('a confusing error')")
        record = folder / f"{package}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    script = f"""
import sys
sys.path.insert(0, sys.argv[1])
for module in {modules}:
    try:
        __import__(module)
    except Exception as error:
        print(type(error).__name__, error)
"""
    return run_command("-c", script, folder, program=(sys.executable,)).stdout.splitlines()


def test_an_old_pytorch_is_named_before_it_is_imported(tmp_path):
    assert messages(tmp_path, {"torch": "2.6.0"}, ["farstep"]) == [
        'UsageError Farstep does not work with PyTorch 2.6.0; run `pip install "torch>=2.8"`'
    ]


def test_each_integration_names_all_that_is_too_old_in_one_message(tmp_path):
    old = {"transformers": "4.57.1", "accelerate": "1.3.0"}
    old |= dict.fromkeys(("lightning", "pytorch_lightning"), "2.2.5")
    modules = ["farstep", "farstep.transformers", "farstep.accelerate", "farstep.lightning"]
    assert messages(tmp_path, old, modules) == [
        (
            "UsageError Farstep does not work with Transformers 4.57.1 or Accelerate 1.3.0; run "
            '`pip install "transformers>=5.6,<6" "accelerate>=1.11,<2"`'
        ),
        (
            "UsageError Farstep does not work with Accelerate 1.3.0; run `pip install "
            '"accelerate>=1.11,<2"`'
        ),
        (
            "UsageError Farstep does not work with Lightning 2.2.5; run `pip install "
            '"lightning>=2.6,<3"`'
        ),
    ]
