"""`farstep plan`. bench/plan.py holds its figures against measurements."""

import json

import pytest
import torch
from safetensors.torch import save_file

from servers import CHUNK, MIB, run_command
from tensors import ones, step_with

GB = 10**9


def plan(*args):
    result = run_command("plan", *map(str, args), "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("count", ["7B", "7b", "7e9", "7000M", "0.007T", "7_000_000_000", "7 B"])
def test_a_count_may_be_written_in_many_ways(count):
    assert plan(count)["parameters"] == 7 * GB


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["7,5B"], "'7,5B' is neither a count"),
        (["nan"], "neither a count"),
        (["some/model"], "nor a folder"),
        (["2T"], "at most 1099511627776 parameters"),
        (["7B", "--link=100"], "--link: 100 is not a speed"),
        (["7B", "--link=100gb/s"], "such as 100Gb/s"),
        (["7B", "--step-time=nan"], "--step-time"),
        (["7B", "--nodes=0"], "--nodes"),
        (["7B", "--nodes=513"], "4104 ranks, and a job may have 4096"),
        (["7B", "--accumulate-on=disk"], "--accumulate-on"),
        (["7B", "--gradients=int2"], "--gradients"),
        (["7B", "--device-memory=9GiB", "--sharded"], "does not go with FSDP2"),
        (["7B", "--gpu-memory=80"], "such as 80GiB"),
        (["7B", "--tokens=0"], "--tokens"),
        (["7B", "--trainable=8B"], "only 7000000000 parameters"),
        (["7B", "--server-memory=100MB"], "raise --server-memory"),
        (["70B", "--server-count=1"], "use at least 2 servers"),
    ],
)
def test_what_cannot_work_is_refused(args, said):
    result = run_command("plan", *args)
    assert result.returncode > 0
    assert said in result.stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_planned_state_is_a_budget_that_just_holds_the_job(adamw, start_server, dtype):
    flags = ["--fp32"] * (dtype == torch.float32)
    state = plan(9 * CHUNK, "--server-count=2", *flags)["memory"]["server_state"]
    servers = [start_server(memory=str(state)) for _ in range(2)]
    opt = adamw([ones(9 * CHUNK, dtype=dtype)], servers=[server.address for server in servers])
    step_with(opt, 1.0)
    assert max(server.status()["memory_used"] for server in servers) > 0.99 * state


def test_replicas_on_several_nodes_cost_the_servers_memory_and_traffic():
    common = ("70B", "--server-memory=256GB", "--link=10GB/s", "--nodes=4")
    replicated, sharded = plan(*common), plan(*common, "--sharded")
    assert replicated["servers"] == {"count": 5, "for_memory": 5, "for_links": 4}
    assert sharded["servers"]["count"] == 4
    assert replicated["memory"]["server"] == pytest.approx(16 * 70 * GB / 5, rel=0.01)
    assert replicated["seconds"]["push"] == pytest.approx(14, rel=0.05)
    assert sharded["seconds"]["push"] == pytest.approx(14 / 4, rel=0.05)
    assert replicated["memory"]["gpu"]["plain"] == pytest.approx(280 * GB, rel=0.01)
    assert replicated["memory"]["gpu"]["overlap"] == pytest.approx(140 * GB, rel=0.01)
    assert sharded["memory"]["gpu"]["plain"] == pytest.approx(280 * GB / 32, rel=0.01)


def test_micro_batches_cost_memory_where_they_add_up():
    common = ("7B", "--micro-batches=4")
    single, servers = plan("7B")["memory"], plan(*common)["memory"]
    trainer = plan(*common, "--accumulate-on=trainer")["memory"]
    assert servers["server_state"] == pytest.approx(16 * 7 * GB, rel=0.01)
    assert servers["gpu"] == single["gpu"]
    assert trainer["server_state"] == single["server_state"]
    assert trainer["gpu"]["overlap"] == pytest.approx(28 * GB, rel=0.02)


@pytest.mark.parametrize(("layout", "nodes_sharing"), [([], 1), (["--sharded"], 2)])
def test_a_sum_on_the_host_or_the_gpu_is_of_the_ranks_part_in_fp32(layout, nodes_sharing):
    common = ("7B", "--nodes=2", "--micro-batches=4", "--step-time=8", *layout)
    servers, trainer, host, gpu = (
        plan(*common, f"--accumulate-on={place}") for place in ("servers", "trainer", "host", "gpu")
    )

    def more(found, place):
        return found["memory"][place]["overlap"] - servers["memory"][place]["overlap"]

    assert more(host, "trainer_host") == pytest.approx(28 * GB / nodes_sharing, rel=0.02)
    assert more(gpu, "gpu") == pytest.approx(28 * GB / nodes_sharing / 8, rel=0.02)
    assert more(host, "gpu") == more(gpu, "trainer_host") == 0
    assert host["seconds"] == gpu["seconds"] == trainer["seconds"]
    assert host["memory"]["server_state"] == trainer["memory"]["server_state"]


def test_auto_takes_the_host_only_with_room_to_spare():
    common = ("7B", "--gpus=1", "--micro-batches=4")
    assert plan(*common, "--accumulate-on=auto", "--host-memory=48GB")["accumulate_on"] == "host"
    assert plan(*common, "--accumulate-on=auto", "--host-memory=44GB")["accumulate_on"] == "servers"
    assert plan(*common, "--accumulate-on=host", "--host-memory=44GB")["fits"]
    assert not plan(*common, "--accumulate-on=host", "--host-memory=28GB")["fits"]


def test_streaming_trades_the_gpus_memory_for_traffic():
    common = ("9.7B", "--gpus=1", "--link=80Gb/s", "--step-time=3", "--micro-batches=3")
    found = plan(*common, "--trainable=1M", "--device-memory=4.85GB")
    assert found["memory"]["gpu"]["overlap"] == pytest.approx(4.85 * GB, rel=0.01)
    # Three quarters of 19.4 GB, at 9.7 GB/s, in each of six passes.
    assert found["seconds"]["stream"] == pytest.approx(1.5)
    assert found["seconds"]["overlap"] == pytest.approx(9)
    assert found["bottleneck"] == "trainer_link"
    assert 19.4 * GB < found["memory"]["server_state"] < 27 * GB
    assert plan(*common, "--device-memory=20GB")["seconds"]["stream"] == 0
    assert not plan(*common, "--device-memory=100MB")["fits"]


def test_a_sharded_model_accumulates_whole_gradients_on_the_trainer():
    common = ("70B", "--sharded", "--micro-batches=4")
    whole = plan(*common, "--accumulate-on=trainer")["memory"]["gpu"]
    assert whole["plain"] == whole["overlap"] == pytest.approx(140 * GB / 8 + 140 * GB, rel=0.01)
    assert plan(*common)["memory"]["gpu"]["plain"] == pytest.approx(280 * GB / 8, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("", ", as do delta pulls"),
        ("--delta-ratio=10", ""),
        ("--fp32", ""),
        ("--micro-batches=4", ""),
    ],
)
def test_the_advice_for_a_slow_link_fits_the_transfer_that_waits(flags, advice):
    result = run_command("plan", "7B", "--step-time=3", "--link=10Gb/s", *flags.split())
    assert f"faster links or longer passes help{advice}.\n" in result.stdout


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_smaller_pushes_are_planned_as_they_are_sent(form, adamw):
    optimizer = adamw([ones(CHUNK)], gradients=form)
    step_with(optimizer, 1)
    assert plan(CHUNK, f"--gradients={form}")["gradient_bytes"] == optimizer.last_step.bytes_pushed

    slow = ("7B", "--gpus=1", "--step-time=3", "--link=10Gb/s", "--delta-ratio=10")
    exact, small = plan(*slow), plan(*slow, f"--gradients={form}")
    share = optimizer.last_step.bytes_pushed / (2 * CHUNK)
    assert small["seconds"]["push"] == pytest.approx(share * exact["seconds"]["push"])
    assert (small["seconds"]["pull"], small["memory"]) == (
        exact["seconds"]["pull"],
        exact["memory"],
    )
    assert "smaller with --gradients" in run_command("plan", *slow).stdout
    assert f'gradients="{form}"' in run_command("plan", *slow, f"--gradients={form}").stdout


def test_a_folder_without_safetensors_asks_for_a_count(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "give a count of parameters" in run_command("plan", tmp_path).stderr


def test_frozen_parameters_stay_on_the_trainers():
    memory = plan("7B", "--trainable=100M")["memory"]
    assert memory["server_state"] == pytest.approx(1.4 * GB, rel=0.01)
    assert 14.2 * GB < memory["gpu"]["plain"] < 14.2 * GB + 256 * MIB


@pytest.mark.parametrize(
    ("flags", "overlap", "bottleneck"),
    [
        ("--step-time=30", 30, "compute"),
        ("--step-time=3", 2 + 2, "trainer_link"),
        ("--step-time=3.3 --delta-ratio=4", 3.3, "compute"),
        ("--step-time=30 --micro-batches=20", 19 * 0.5 + 20 * 2 + 2, "trainer_link"),
        ("--step-time=30 --micro-batches=20 --accumulate-on=trainer", 28.5 + 2 + 2, "trainer_link"),
        ("--step-time=30 --micro-batches=4", 30, "compute"),
        ("--step-time=3 --server-link=40Gb/s", 4 + 4, "server_links"),
        ("--step-time=3 --update-rate=1B", 2 + 9.7, "update"),
    ],
)
def test_overlap_hides_each_transfer_behind_one_pass(flags, overlap, bottleneck):
    """A push takes 2 s, and an update 0.97 s unless its rate is given."""
    rate = ["--update-rate=10B"] * ("update-rate" not in flags)
    found = plan("9.7B", "--link=80Gb/s", *rate, *flags.split())
    seconds = found["seconds"]
    assert seconds["overlap"] == pytest.approx(overlap)
    assert seconds["compute"] <= min(seconds["delayed"], seconds["overlap"])
    assert seconds["plain"] == pytest.approx(
        seconds["compute"] + seconds["push"] + max(seconds["update"], seconds["pull"])
    )
    assert found["bottleneck"] == bottleneck


def test_a_folder_counts_what_the_model_trains(tmp_path):
    table = torch.randn(50, 8)
    shards = {
        "a.safetensors": {"embed.weight": table, "h.attn.bias": torch.ones(1, 1, 32, 32)},
        "b.safetensors": {"head.weight": table, "h.bias": torch.ones(3, dtype=torch.bfloat16)},
    }
    for name, tensors in shards.items():
        save_file(tensors, tmp_path / name)
    index = {"weight_map": {key: name for name, tensors in shards.items() for key in tensors}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for rows, tied, parameters in ((50, True, 403), (50.0, True, 403), (50, False, 803)):
        config = {"vocab_size": rows, "tie_word_embeddings": tied}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert plan(tmp_path)["parameters"] == parameters
    assert plan(tmp_path / "a.safetensors")["parameters"] == 400

    save_file({"w": torch.ones(4, dtype=torch.uint8)}, tmp_path / "a.safetensors")
    assert "quantized; give a count" in run_command("plan", tmp_path).stderr


def test_the_text_has_the_figures_of_the_json():
    seconds = plan("7B", "--step-time=3")["seconds"]
    text = run_command("plan", "7B", "--step-time=3").stdout
    assert all(f"{seconds[mode]:.2f} s" in text for mode in ("plain", "overlap", "delayed"))
    assert "91.4 GiB of state" in text
