"""`farstep plan` for each kind of state: the rule, the moments and the average."""

import json

import pytest
import torch
from state_kinds import KINDS
from test_plan import plan

from servers import CHUNK, run_command
from tensors import ones, step_with


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_planned_state_just_holds_the_job_and_fills_its_checkpoint(
    kind, adamw, start_server, tmp_path
):
    planned = plan(3 * CHUNK, *kind.plan_flags)
    budget = planned["memory"]["server_state"]
    server = start_server("--threads=1", memory=str(budget))
    optimizer = adamw([ones(3 * CHUNK)], servers=server.address, **kind.options)
    step_with(optimizer, 1)
    assert server.status()["memory_used"] > 0.99 * budget
    optimizer.save(tmp_path)
    saved = sum(file.stat().st_size for file in tmp_path.glob("*.safetensors"))
    assert 0 < saved - planned["checkpoint_bytes"] < 1024


@pytest.mark.parametrize(
    ("flags", "dtype", "average", "more"),
    [
        ((), torch.bfloat16, None, 5),
        (("--fp32",), torch.float32, None, 8),
        (("--average",), torch.bfloat16, 0.5, 10),
    ],
)
def test_the_planned_state_just_holds_a_job_that_publishes(
    flags, dtype, average, more, adamw, start_server
):
    budget = plan(3 * CHUNK, "--publish", *flags)["memory"]["server_state"]
    assert budget - plan(3 * CHUNK, *flags)["memory"]["server_state"] == more * 3 * CHUNK
    server = start_server("--threads=1", memory=str(budget))
    options = {"servers": server.address, "job": "run", "average": average, "publish_every": 1}
    step_with(adamw([ones(3 * CHUNK, dtype=dtype)], **options), 1)
    assert server.status()["memory_used"] > 0.99 * budget


def test_published_versions_are_never_spilled_and_need_farstep():
    def servers(*flags):
        found = plan("100B", "--server-memory=256GiB", "--server-spill=100TB", *flags)
        return found["servers"]["for_memory"]

    assert (servers(), servers("--publish")) == (1, 3)
    assert plan("1M")["advice"]["verdict"] == "not_needed"
    assert "--publish-every STEPS" in run_command("plan", "1M", "--publish").stdout


def test_smaller_state_spills_as_planned(adamw, start_server, tmp_path):
    flags = ("--server-memory=288MiB", "--server-spill=1GiB", "--moments=int8", "--average")
    planned = plan(24 * CHUNK, *flags)
    budget = (32 << 20) - (288 << 20) // 100
    server = start_server("--spill-dir", tmp_path, "--spill=1GiB", memory=str(budget))
    step_with(adamw([ones(24 * CHUNK)], servers=server.address, moments="int8", average=0.5), 1)
    page = 10.25 * CHUNK
    assert planned["memory"]["server_disk"] > 10 * page
    assert server.status()["spill_used"] == pytest.approx(
        planned["memory"]["server_disk"], abs=page
    )


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_streamed_frozen_weights_take_their_own_size_under_any_rule(optimizer):
    found = plan("10B", "--trainable=1M", "--device-memory=4GB", f"--optimizer={optimizer}")
    assert found["memory"]["server_state"] == pytest.approx(20e9, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "share"),
    [
        ("--optimizer=adamw", 1),
        ("--optimizer=sgd", 12 / 28),
        ("--optimizer=lion", 20 / 28),
        ("--optimizer=amsgrad --average", 44 / 28),
        ("--moments=bf16", 1 / 1.25),
        ("--moments=int8", 1),
    ],
)
def test_an_update_takes_as_long_as_its_bytes_or_its_coding(flags, share):
    seconds = plan("8B", "--update-rate=4B", *flags.split())["seconds"]
    assert seconds["update"] == pytest.approx(2 * share)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--optimizer=amsgrad --moments=int8", "amsgrad cannot have int8 moments, because"),
        ("--optimizer=raw_bytes", "momentum_sgd"),
        ("--moments=fp16", "--moments"),
    ],
)
def test_a_kind_that_the_servers_would_refuse_is_refused(flags, said):
    result = run_command("plan", "7B", *flags.split())
    assert result.returncode > 0
    assert said in result.stderr
    assert not result.stdout


def test_the_options_repeat_the_moments_and_the_average():
    text = run_command("plan", "30B", "--moments=int8", "--average").stdout
    assert "adam, int8 moments, average; a checkpoint takes 286.4 GiB" in text
    assert "to hold 12.25 bytes per parameter" in text
    again, python, launch = text.splitlines()[-3:]
    assert "--moments int8 --average" in again
    assert 'moments="int8", average=DECAY' in python
    assert "--moments int8 --average DECAY" in launch
    assert "moments=" not in run_command("plan", "70B", "--optimizer=sgd", "--moments=int8").stdout


@pytest.mark.parametrize(
    ("run", "offered"),
    [
        ("30B", []),
        ("50B", [("bf16", 1)]),
        ("50B --server-count=2", [("bf16", 1)]),
        ("50B --server-spill=1TB", [("bf16", 1)]),
        ("60B --server-count=1", [("int8", 1)]),
        ("60B --moments=bf16", [("int8", 1)]),
        ("120B", [("bf16", 3), ("int8", 2)]),
        ("70B --server-spill=1TB", []),
        ("50B --optimizer=amsgrad --server-count=1", []),
        ("100B --optimizer=sgd", []),
    ],
)
def test_smaller_moments_are_offered_where_they_would_fit_but_never_assumed(run, offered):
    found = json.loads(run_command("plan", *run.split(), "--json").stdout)
    assert [(e["moments"], e["server_count"]) for e in found["smaller_moments"]] == offered
    text = run_command("plan", *run.split()).stdout
    assert ("change the numbers" in text) == bool(offered)
    assert ("moments=" in text) == ("--moments" in run)
    for moments, servers in offered:
        assert f"With --moments {moments}, the state would fit in the memory of {servers}" in text
        assert f'moments="{moments}"' not in text
        taken = plan(run.split()[0], f"--moments={moments}", f"--server-count={servers}")
        assert taken["memory"]["server_disk"] == 0


def test_a_rule_with_less_state_may_not_need_farstep():
    run = ("5B", "--gpus=1", "--tokens=64")
    assert plan(*run)["advice"]["verdict"] == "use"
    assert plan(*run, "--optimizer=lion", "--average")["advice"]["verdict"] == "use"
    assert "a stock Lion fits" in run_command("plan", *run, "--optimizer=lion").stdout
