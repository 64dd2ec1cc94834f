"""The demo, on a tiny model made here, and the quickstart."""

import importlib.util
import os
import re
import runpy
from pathlib import Path

import pytest

from pretrained import save_with_tokenizer

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"


@pytest.fixture(scope="module")
def demo():
    spec = importlib.util.spec_from_file_location("demo", EXAMPLES / "demo.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return ["--model", str(save_with_tokenizer(tmp_path_factory.mktemp("model")))]


def children():
    return set(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())


def test_the_demo_learns_through_two_servers_and_stops_them(demo, tiny_model, capsys, device):
    before = children()
    assert demo.main([*tiny_model, "--steps", "20", "--lr", "0.01", "--device", str(device)]) == 0
    assert children() <= before
    output = capsys.readouterr().out
    for text in ("training", "held-out"):
        losses = re.search(rf"{text} text: ([\d.]+) before, ([\d.]+) after", output)
        assert float(losses[2]) < float(losses[1]) - 0.5
    assert len(re.findall(r"server \S+: [\d,]+ MB of optimizer state", output)) == 2
    assert ("of it in Farstep" in output) == ("Simulated GPU" not in output)


def test_ctrl_c_stops_the_demos_servers(demo, tiny_model, monkeypatch):
    before = children()
    started = set()

    def interrupt(*_):
        started.update(children() - before)
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "train", interrupt)
    assert demo.main(tiny_model) == 130
    assert len(started) == 2
    assert not started & children()


def test_the_demo_uses_the_servers_it_is_given(demo, tiny_model, server, capsys):
    assert demo.main([*tiny_model, "--steps", "1", "--servers", server.address]) == 0
    assert f"server {server.address}:" in capsys.readouterr().out
    assert server.jobs() == []


def test_the_demo_reads_a_text_from_windows(demo, tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(b"\xef\xbb\xbfcaf\xc3\xa9\r\nau lait\r\n")
    assert demo.read_text(path) == "café\nau lait\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "too short"),
        (b"A few words.", "too short"),
        ("café".encode("latin-1"), "not UTF-8"),
        ("cafe".encode("utf-16"), "not UTF-8"),
        ("cafe".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_the_demo_says_what_is_wrong_with_a_text(
    demo, tiny_model, tmp_path, capsys, content, cause
):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    assert demo.main([*tiny_model, "--text", str(path)]) == 1
    assert cause in capsys.readouterr().err


def test_the_quickstart_learns(capsys):
    runpy.run_path(str(EXAMPLES / "quickstart.py"))["optimizer"].close()
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 20
