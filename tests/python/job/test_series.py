"""What a restore may pass over, and who may write a series of checkpoints."""

import json
import os
from contextlib import contextmanager
from functools import partial

import pytest
import xxhash

import farstep
from servers import CHUNK, addresses, run_command
from tensors import assert_state, ones, step_with


def names_in(series):
    return sorted(path.name for path in series.glob("[0-9]*"))


@pytest.fixture
def lost(adamw, start_server, tmp_path):
    """Resumes a job that has checkpoints of steps 1 and 2, and that its two servers have lost."""
    servers = [start_server("--data-dir", tmp_path) for _ in range(2)]
    series = farstep.Checkpoints(tmp_path, every=1)
    make = partial(adamw, servers=addresses(servers), job="run", checkpoint=series)
    optimizer = make([ones(2 * CHUNK)])
    for _ in range(2):
        step_with(optimizer, 1)
    optimizer.close(delete=True)
    return lambda: make([ones(2 * CHUNK)], resume=True)


@contextmanager
def replaced(path, make):
    kept = path.rename(path.with_name("kept"))
    make(path, kept)
    yield
    kept.replace(path)


def link_to_itself(path, _):
    """Not even root can open this."""
    path.symlink_to(path)


def link_that_only_servers_refuse(path, kept):
    path.symlink_to(kept)


def newer_format(path, kept):
    manifest = json.loads(kept.read_text())
    del manifest["farstep_xxh3"]
    rest = json.dumps({**manifest, "format": 3})[1:].encode()
    path.write_bytes(b'{"farstep_xxh3":"%016x",%s' % (xxhash.xxh3_64_intdigest(rest), rest))


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("manifest.json", link_to_itself, "cannot open"),
        ("*1.safetensors", link_to_itself, "cannot open"),
        ("*1.safetensors", link_that_only_servers_refuse, "server .* cannot open"),
        ("manifest.json", newer_format, "format 3"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_now_stops_the_restore(lost, tmp_path, name, make, cause):
    newest = tmp_path / "run/000002-step-2"
    said = f"{cause}.*may well be whole"
    with (
        replaced(next(newest.glob(name)), make),
        pytest.raises(farstep.CheckpointError, match=said),
    ):
        lost()
    assert names_in(tmp_path / "run") == ["000001-step-1", "000002-step-2"]
    assert lost().restored_from == str(newest)


def spoil_the_end(path):
    path.write_bytes(path.read_bytes()[:-4] + b"oops")


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("*1.safetensors", spoil_the_end),
        ("*1.safetensors", os.unlink),
        ("*1.safetensors", lambda path: os.truncate(path, 100)),
        ("manifest.json", spoil_the_end),
        ("manifest.json", lambda path: os.truncate(path, 0)),
    ],
)
def test_a_damaged_checkpoint_is_set_aside(lost, tmp_path, name, spoil):
    spoil(next((tmp_path / "run/000002-step-2").glob(name)))
    heir = lost()
    assert_state(heir, heir.param_groups[0]["params"][0], step=1, master=0.9)
    assert names_in(tmp_path / "run") == ["000001-step-1", "000002-step-2.damaged"]


@pytest.fixture
def run_on(adamw, tmp_path):
    def make(server, **options):
        series = farstep.Checkpoints(tmp_path, every=None)
        return adamw([ones(3)], servers=server.address, job="run", checkpoint=series, **options)

    return make


@pytest.mark.parametrize("moved", [False, True])
def test_a_second_job_of_one_name_is_kept_out_of_a_running_ones_series(run_on, start_server, moved):
    home, other = start_server(), start_server()
    first = run_on(start_server() if moved else home)
    if moved:
        step_with(first, 1)
        first.move(home.address)
    for resume in (False, "auto"):
        step_with(first, 1)
        with pytest.raises(farstep.UsageError, match=f"another job named 'run'.*{home.address}"):
            run_on(other, resume=resume)
        first.save()
    assert not other.jobs()
    run_on(home, resume=True).save()


def test_a_series_passes_to_the_heir_of_a_job_that_is_gone(run_on, start_server):
    home = start_server()
    first = run_on(home)
    step_with(first, 1)
    first.save()
    assert run_command("job", "rm", "run", "--servers", home.address).returncode == 0
    run_on(start_server(), resume=True).save()


def test_a_job_that_was_given_up_for_lost_cannot_prune_its_heirs_checkpoints(
    run_on, start_server, tmp_path
):
    home = start_server()
    first = run_on(home)
    step_with(first, 1)
    first.save()
    home.pause()
    with run_on(start_server(), resume=True) as heir:
        heir.save()
    home.resume()
    step_with(first, 1)
    with pytest.raises(farstep.CheckpointError, match=r"another job of this name.*has taken"):
        first.save()
    assert names_in(tmp_path / "run") == ["000001-step-1", "000002-step-1"]
    first.save(tmp_path / "elsewhere")


def test_periodic_saves_that_keep_failing_reach_the_trainer(adamw, tmp_path):
    p, series = ones(3), tmp_path / "series"
    optimizer = adamw([p], lr=0.01, checkpoint=farstep.Checkpoints(series, every=1))
    series.rmdir()
    series.touch()

    def train():
        # A save begins only when the one before has ended.
        for _ in range(5):
            step_with(optimizer, 1)

    with pytest.raises(farstep.CheckpointError, match="the last 3 periodic saves have failed"):
        train()
    steps = optimizer.last_step.step
    assert steps in (3, 4)
    series.unlink()
    train()
    assert_state(optimizer, p, step=steps + 5, master=0.95 - 0.01 * steps)
    optimizer.close()
    assert names_in(series)[-1].endswith(f"step-{steps + 5}")


def test_a_job_that_has_lost_its_series_hears_of_it(adamw, start_server, tmp_path):
    make = partial(adamw, job="run", checkpoint=farstep.Checkpoints(tmp_path, every=1))
    home = start_server()
    first = make([ones(3)], servers=home.address)
    home.pause()
    make([ones(3)], servers=start_server().address)
    home.resume()
    for _ in range(3):
        step_with(first, 1)
    with pytest.raises(farstep.CheckpointError, match=r"periodic saves.*another job of this name"):
        first.close()
