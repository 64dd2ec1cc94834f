"""save(), load() and checkpoint=, with real servers."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import load_file

import farstep
from overlapping import Net, Weighted, train
from relay import Relay
from servers import CHUNK, PATIENCE, addresses, run_command
from tensors import STATE, assert_identical, assert_state, ones, randn, snapshot, step_with

FORMAT_1 = Path(__file__).parents[2] / "data" / "format-1"


def start(adamw, seed, overlap=False, **options):
    torch.manual_seed(seed)
    model = Net()
    optimizer = adamw(model.named_parameters(), max_grad_norm=0.1, **options)
    if overlap:
        farstep.overlap(model, optimizer)
    return model, optimizer


def undisturbed(adamw, steps, **options):
    model, optimizer = start(adamw, 1, **options)
    train(model, optimizer, range(steps))
    return snapshot(optimizer)


def shards_of(folder):
    return sorted(folder.glob("*.safetensors"))


def bytes_written_by(server):
    lines = Path(f"/proc/{server.pid}/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["wchar"])


@pytest.mark.parametrize("overlap", [False, True])
def test_five_steps_on_two_servers_and_five_on_three_are_ten(adamw, layouts, tmp_path, overlap):
    every, scale = layouts["three_servers"], farstep.LossScale(initial=4, window=3)
    model, optimizer = start(adamw, 1, overlap, servers=every[:2], loss_scale=scale)
    train(model, optimizer, range(5))
    pending = optimizer.save(tmp_path / "ü [1]", wait=False)
    train(model, optimizer, range(5, 10))
    pending.wait()
    assert pending.done()
    model, heir = start(adamw, 2, overlap, servers=every, loss_scale=scale)
    heir.load(tmp_path / "ü [1]")
    assert heir.loss_scale == 8
    train(model, heir, range(5, 10))
    expected = undisturbed(adamw, 10, loss_scale=scale)
    assert_identical(snapshot(heir), expected)
    assert_identical(snapshot(optimizer), expected)


def test_the_files_are_as_documented(adamw, servers, tmp_path):
    params = {"large": randn(2, CHUNK + 1), "scalar": randn(), "empty": randn(0)}
    optimizer = adamw(params.items(), servers=servers)
    step_with(optimizer, 0.5)
    optimizer.save(tmp_path)
    text = (tmp_path / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["farstep_xxh3"] == xxhash.xxh3_64_hexdigest(text.partition(b",")[2])
    assert (manifest["format"], manifest["progress"]["step"]) == (1, "1")
    found = {name: torch.full((3, p.numel()), torch.nan) for name, p in params.items()}
    for shard in manifest["shards"]:
        entries = load_file(tmp_path / shard["file"])
        for entry in shard["ranges"]:
            name = manifest["tensors"][entry.get("tensor", 0)]["name"]
            begin = int(entry.get("begin", 0))
            end = begin + int(entry["size"])
            values = found[name][:, begin:end] = entries[f"{name}[{begin}:{end}]"]
            assert xxhash.xxh3_64_intdigest(values.numpy().tobytes()) == int(entry["xxh3"])
    for name, p in params.items():
        state = optimizer.read_state(p)
        assert torch.equal(found[name], torch.stack([state[key].flatten() for key in STATE]))


def test_a_stored_checkpoint_of_format_1_loads(adamw):
    """Two servers wrote it after two steps of g = 1, the second without "bias"."""
    weight, bias = randn(2, 3), randn(2, dtype=torch.float32)
    optimizer = adamw([("weight", weight), ("bias", bias)], lr=5, loss_scale="dynamic")
    optimizer.load(FORMAT_1)
    assert_state(optimizer, weight, step=2, master=0.8, exp_avg=0.19, exp_avg_sq=0.001999)
    assert_state(optimizer, bias, step=1, master=0.9, exp_avg=0.1, exp_avg_sq=0.001)
    assert (optimizer.param_groups[0]["lr"], optimizer.loss_scale) == (0.1, 4)
    assert optimizer.user_state == b"\0position\n"


def test_servers_write_the_shards_only_if_all_see_the_folder(adamw, start_server, tmp_path, capfd):
    (tmp_path / "link").symlink_to(tmp_path / "data")
    sharing = [start_server("--data-dir", tmp_path / "data") for _ in range(2)]
    stranger = start_server("--data-dir", tmp_path / "other")
    for servers, folder, direct in [
        (sharing, "link/a", True),
        (sharing, "data/../data-2", False),
        ([sharing[0], stranger], "data/b", False),
    ]:
        optimizer = adamw([ones(2 * CHUNK)], servers=addresses(servers))
        step_with(optimizer, 1)
        before = [bytes_written_by(server) for server in servers]
        optimizer.save(tmp_path / folder)
        for server, earlier in zip(servers, before, strict=True):
            assert (bytes_written_by(server) - earlier >= 12 * CHUNK) == direct
        assert ("not all servers share" in capfd.readouterr().err) == (stranger in servers)
        step_with(optimizer, 1)
        optimizer.load(tmp_path / folder)
        assert_state(optimizer, optimizer.param_groups[0]["params"][0], step=1, master=0.9)


def test_a_server_with_its_own_disk_at_the_same_path_is_found_out(adamw, start_server, tmp_path):
    mount = 'mount -t tmpfs none "$1" && mkdir "$1/saved" && shift && exec farstep "$@"'
    private = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", tmp_path)
    if run_command("--version", program=private).returncode != 0:
        pytest.skip("needs user and mount namespaces")
    server, p = start_server("--data-dir", tmp_path, program=private), ones(3)
    optimizer = adamw([p], servers=server.address)
    step_with(optimizer, 1)
    optimizer.save(tmp_path / "saved")
    step_with(optimizer, 1)
    optimizer.load(tmp_path / "saved")
    assert_state(optimizer, p, step=1, master=0.9)


def test_the_usual_order_of_saving_and_loading_a_scheduler_is_exact(adamw, tmp_path):
    def run(steps, resume=False):
        p = ones(3)
        optimizer = adamw([p])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if resume:
            optimizer.load(tmp_path)
            scheduler.load_state_dict(json.loads(optimizer.user_state))
        for _ in range(steps):
            step_with(optimizer, 1)
            scheduler.step()
        optimizer.user_state = json.dumps(scheduler.state_dict()).encode()
        optimizer.save(tmp_path)
        return snapshot(optimizer)

    expected = run(4)
    run(2)
    assert_identical(run(2, resume=True), expected)
    assert len(shards_of(tmp_path)) == 1


def test_edits_and_tensors_that_are_frozen_now_come_back(adamw, tmp_path):
    a, b = ones(3), ones(3)
    optimizer = adamw([a, b])
    step_with(optimizer, 1)
    a.data.fill_(5)
    optimizer.save(tmp_path)
    a, b = ones(3), ones(3).requires_grad_(False)
    heir = adamw([a, b])
    heir.load(tmp_path)
    assert_state(heir, a, step=1, master=5)
    assert_state(heir, b, step=1, master=0.9)


def test_a_tensor_that_was_unfrozen_since_the_last_step_is_saved(adamw, tmp_path):
    a, b = ones(3), ones(3).requires_grad_(False)
    optimizer = adamw([a, b])
    a.grad = torch.ones_like(a)
    optimizer.step()
    b.requires_grad_(True)
    optimizer.save(tmp_path)
    step_with(optimizer, 1)
    optimizer.load(tmp_path)
    assert_state(optimizer, b, step=0, master=1)


def test_an_interrupt_before_a_load_writes_leaves_the_optimizer_usable(
    adamw, start_server, tmp_path, request
):
    # A run in a shell's background inherits SIGINT as ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    server, p = start_server(), ones(3)
    with closing(Relay(server.address)) as relay:
        optimizer = adamw([p], servers=relay.address)
        step_with(optimizer, 1)
        optimizer.save(tmp_path)
        step_with(optimizer, 1)

        def interrupt():
            server.pause()
            os.kill(os.getpid(), signal.SIGINT)

        # The first call of a load asks whether the server sees the folder, and names it.
        relay.after("push", len(bytes(tmp_path)), interrupt)
        with pytest.raises(KeyboardInterrupt):
            optimizer.load(tmp_path)
        server.resume()
        step_with(optimizer, 1)
        assert_state(optimizer, p, step=3, master=0.7)
        optimizer.close()


def test_saving_drains_a_delayed_update(adamw, tmp_path):
    model = Weighted()
    optimizer = adamw(model.named_parameters())
    farstep.overlap(model, optimizer, delay_after=0)
    model(1).backward()
    optimizer.step()
    assert (model.weight == 1).all()
    optimizer.save(tmp_path)
    assert (model.weight == 0.9).all()
    optimizer.zero_grad()
    model(1).backward()
    optimizer.step()
    optimizer.load(tmp_path)
    assert_state(optimizer, model.weight, step=1, master=0.9)


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "name", "cause"),
    [
        (lambda path: os.truncate(path, 100), "*.safetensors", "truncated"),
        (lambda path: flip_a_bit(path, -1), "*.safetensors", "fail their checksum"),
        (lambda path: flip_a_bit(path, 20), "*.safetensors", "header fails its checksum"),
        (Path.unlink, "*.safetensors", "No such file"),
        (lambda path: flip_a_bit(path, 60), "manifest.json", "fails its checksum"),
        (Path.unlink, "manifest.json", "its save has not finished"),
    ],
)
def test_damage_is_named_and_training_goes_on(adamw, tmp_path, spoil, name, cause):
    model, optimizer = start(adamw, 1)
    train(model, optimizer, range(1))
    optimizer.save(tmp_path)
    train(model, optimizer, range(1, 2))
    (path,) = tmp_path.glob(name)
    spoil(path)
    with pytest.raises(farstep.CheckpointError, match=f"{path.name}.*{cause}"):
        optimizer.load(tmp_path)
    result = run_command("checkpoint", "verify", tmp_path)
    assert (result.returncode, path.name in result.stderr, cause in result.stderr) == (1, 1, 1)
    train(model, optimizer, range(2, 3))
    assert_identical(snapshot(optimizer), undisturbed(adamw, 3))


def test_a_fresh_optimizer_is_unusable_after_a_failed_load_until_one_succeeds(adamw, tmp_path):
    optimizer = adamw([ones(3)])
    step_with(optimizer, 1)
    optimizer.save(tmp_path / "good")
    shutil.copytree(tmp_path / "good", tmp_path / "bad")
    flip_a_bit(shards_of(tmp_path / "bad")[0], -1)
    p = ones(3)
    heir = adamw([p])
    with pytest.raises(farstep.CheckpointError, match="of no use until a load succeeds"):
        heir.load(tmp_path / "bad")
    for use in (heir.step, heir.state_dict, lambda: heir.save(tmp_path / "good")):
        with pytest.raises(farstep.UsageError, match="load it again"):
            use()
    heir.load(tmp_path / "good")
    step_with(heir, 1)
    assert_state(heir, p, step=2, master=0.8)


def test_a_full_disk_on_a_server_keeps_the_job_and_the_last_checkpoint(
    adamw, start_server, tmp_path
):
    server, p = start_server("--data-dir", tmp_path), ones(CHUNK)
    optimizer = adamw([p], servers=server.address)
    step_with(optimizer, 1)
    (tmp_path / "notes.txt").write_text("mine")
    optimizer.save(tmp_path)
    before = sorted(tmp_path.iterdir())
    subprocess.run(["prlimit", f"--pid={server.pid}", f"--fsize={CHUNK}"], check=True)
    step_with(optimizer, 1)
    with pytest.raises(farstep.CheckpointError, match=f"{server.address}: cannot write"):
        optimizer.save(tmp_path)
    assert sorted(tmp_path.iterdir()) == before
    step_with(optimizer, 1)
    assert_state(optimizer, p, step=3, master=0.7)
    optimizer.load(tmp_path)
    assert_state(optimizer, p, step=1, master=0.9)


@pytest.mark.usefixtures("transport")
def test_a_killed_server_costs_the_steps_since_the_last_checkpoint(
    adamw, start_server, tmp_path, capfd
):
    servers = [start_server("--data-dir", tmp_path) for _ in range(2)]
    named = {"job": "../run", "checkpoint": farstep.Checkpoints(tmp_path, every=2), "timeout": 2}
    model, optimizer = start(adamw, 1, servers=addresses(servers), **named)
    train(model, optimizer, range(6))
    optimizer.save()
    train(model, optimizer, range(6, 7))
    series = tmp_path / "%2E.%2Frun"
    assert sorted(path.name for path in series.glob("0*")) == ["000003-step-6", "000004-step-6"]
    servers[1].kill()
    with pytest.raises(farstep.UnavailableError, match=servers[1].address):
        train(model, optimizer, range(7, 8))

    servers[1] = start_server("--data-dir", tmp_path)
    model, heir = start(adamw, 2, servers=addresses(servers), resume=True, **named)
    assert (heir.resumed, heir.restored_from) == (True, str(series / "000004-step-6"))
    assert "has been restored to step 6" in capfd.readouterr().err
    train(model, heir, range(6, 9))
    assert_identical(snapshot(heir), undisturbed(adamw, 9))


def test_exiting_waits_for_a_save(tmp_path):
    program = (
        "import farstep, torch; p = torch.nn.Parameter(torch.ones(1 << 23));"
        "opt = farstep.AdamW([p], checkpoint=farstep.Checkpoints('series', every=1));"
        "p.grad = p.detach(); opt.step()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=PATIENCE)
    assert "is whole: step 1" in run_command("checkpoint", "verify", tmp_path / "series").stdout


@pytest.mark.parametrize("folder", ["", 3, "a\0b", "s3://bucket/run"])
def test_what_is_not_a_folder_is_refused(adamw, folder):
    optimizer = adamw([ones(1)])
    for use in (optimizer.save, optimizer.load, lambda path: adamw([ones(1)], checkpoint=path)):
        with pytest.raises(farstep.UsageError, match="folder must be"):
            use(folder)
    with pytest.raises(farstep.UsageError, match="needs a folder"):
        optimizer.save()


def test_groups_keep_their_options_in_another_order_and_when_added_later(adamw, tmp_path):
    def group(name, lr=1.0):
        return {"params": [(name, ones(1))], "lr": lr}

    frozen = {"params": [("late", ones(1).requires_grad_(False))], "lr": 0.5}
    adamw([group("body", 0.001), group("head", 0.1), frozen]).save(tmp_path)
    optimizer = adamw([group("head"), group("body")])
    optimizer.load(tmp_path)
    optimizer.add_param_group(group("late"))
    assert [each["lr"] for each in optimizer.param_groups] == [0.1, 0.001, 0.5]


def test_an_option_that_could_not_be_saved_is_named_if_it_is_missing(adamw, tmp_path):
    adamw([{"params": [ones(1)], "rule": len}]).save(tmp_path)
    adamw([{"params": [ones(1)], "rule": len}]).load(tmp_path)
    with pytest.warns(farstep.FarstepWarning, match=r"options \['rule'\]"):
        adamw([ones(1)]).load(tmp_path)
