"""The timeline's file, against the rules of the JSON trace format."""

import json
from collections import Counter, defaultdict

import pytest
import torch
from torch import nn

import farstep


def train(optimizer, model, steps):
    for _ in range(steps):
        model(torch.ones(1024)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_it_shows_each_step_pass_and_transfer(adamw, servers, tmp_path):
    path = tmp_path / 'new "folder"' / "trace.json"
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024))
    optimizer = adamw(model.named_parameters(), servers=servers, timeline=path)
    farstep.overlap(model, optimizer)
    train(optimizer, model, 3)
    # As a kill would leave it.
    assert json.loads(path.read_text().rpartition("\n")[0] + "]")
    optimizer.close()

    events = json.loads(path.read_text())
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        slices[tracks[event["tid"]]].append(event)
    assert Counter(e["name"] for e in slices["compute"]) == {"forward": 3, "backward": 3}
    assert [e["args"]["step"] for e in slices["optimizer"] if e["name"] == "step"] == [1, 2, 3]
    size = sum(p.nbytes for p in model.parameters())
    for track in ("to the servers", "from the servers"):
        assert sum(e["args"]["bytes"] for e in slices[track]) == 3 * size
    # Perfetto drops a slice that overlaps another of its track without lying within it.
    for track in slices.values():
        ends = []
        for event in sorted(track, key=lambda e: (e["ts"], -e["dur"])):
            ends = [end for end in ends if end > event["ts"]]
            assert event["dur"] >= 0
            assert all(event["ts"] + event["dur"] <= end for end in ends)
            ends.append(event["ts"] + event["dur"])


def test_the_environment_can_ask_for_it(adamw, monkeypatch, tmp_path):
    monkeypatch.setenv("FARSTEP_TIMELINE", str(tmp_path / "trace.json"))
    model = nn.Linear(1024, 1)
    with adamw(model.parameters()) as optimizer:
        train(optimizer, model, 1)
    names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())}
    assert names >= {"step", "push", "decide", "pull", "transfer"}


def test_a_file_that_cannot_be_written_is_named_and_ends_no_training(adamw, tmp_path):
    model = nn.Linear(1024, 1)
    with pytest.raises(farstep.UsageError, match=r"cannot write the timeline.*directory"):
        adamw(model.parameters(), timeline=tmp_path)
    with pytest.warns(farstep.FarstepWarning, match="No space left"):
        optimizer = adamw(model.parameters(), timeline="/dev/full")
    train(optimizer, model, 2)
    assert optimizer.last_step.step == 2


def test_two_optimizers_do_not_share_a_file(adamw, tmp_path):
    models = nn.Linear(1024, 1), nn.Linear(1024, 1)
    optimizers = [adamw(m.parameters(), timeline=tmp_path / "trace.json") for m in models]
    for steps, (optimizer, model) in enumerate(zip(optimizers, models, strict=True), 1):
        train(optimizer, model, steps)
        optimizer.close()
    for steps, name in enumerate(("trace.json", "trace.2.json"), 1):
        events = json.loads((tmp_path / name).read_text())
        assert sum(event["name"] == "step" for event in events) == steps
