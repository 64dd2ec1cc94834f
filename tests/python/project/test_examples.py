"""The demo and its readers, on a tiny model made here, and the quickstart."""

import importlib
import os
import re
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from pretrained import save_with_tokenizer
from ranks.launch import context
from servers import PATIENCE

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"


@pytest.fixture
def demo(monkeypatch):
    """The other examples import it."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("demo")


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


def test_the_evaluator_follows_the_demo(demo, tiny_model, server, tmp_path, capsys, monkeypatch):
    evaluator = importlib.import_module("evaluator")
    shared = [*tiny_model, "--servers", server.address, "--job", "followed", "--steps", "8"]
    plot, train, follow = tmp_path / "loss.svg", demo.train, evaluator.follow
    seen = threading.Semaphore(0)

    def announcing(*arguments):
        for step in follow(*arguments):
            seen.release()
            yield step

    def train_while_followed(*arguments):
        """A tiny model would otherwise be done before the evaluator has begun."""
        followed.append(thread.submit(evaluator.main, [*shared, "--plot", str(plot)]))
        assert seen.acquire(timeout=PATIENCE)
        train(*arguments)
        assert followed[0].result(PATIENCE) == 0

    monkeypatch.setattr(evaluator, "follow", announcing)
    monkeypatch.setattr(demo, "train", train_while_followed)
    followed = []
    with ThreadPoolExecutor(1) as thread:
        assert demo.main([*shared, "--lr", "0.01", "--publish-every", "4"]) == 0
    output = capsys.readouterr().out
    losses = dict(re.findall(r"step +(\d+)  held-out loss +([\d.]+)", output))
    assert f"held-out text: {losses['0']} before, {losses['8']} after" in output
    assert len(ElementTree.parse(plot).findall("{*}circle")) == len(losses)
    assert server.jobs() == []


@pytest.mark.usefixtures("demo")
def test_a_model_learns_from_the_rewards_of_another_process(tiny_model, server, capsys, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    rewards = importlib.import_module("rewards")
    options = ["--servers", server.address, "--words", "the and a of to", "--lr", "0.01"]
    assert rewards.main([*tiny_model, *options, "--batch", "48"], context.get_start_method()) == 0
    output = capsys.readouterr().out
    first, last = re.search(r"Mean reward: ([\d.]+) in .*, ([\d.]+) in", output).groups()
    assert float(last) > float(first) + 0.5
    ages = [int(a) - int(b) for a, b in re.findall(r"step +(\d+) .* of step +(\d+)", output)]
    assert len(ages) == 24
    assert set(ages) <= {1, 2}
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
