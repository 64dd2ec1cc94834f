"""What `farstep checkpoint import` refuses, and what a failure leaves behind."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from imported import TAG, edit, inspect
from zero_runs import SAVED_AT

from farstep._zero import command, values
from servers import MIB

# The first test on a machine waits for DeepSpeed to compile its kernel.
pytestmark = pytest.mark.timeout(900)

RANK_1 = "zero_pp_rank_1_mp_rank_00_optim_states.pt"


def test_a_folder_that_names_no_save_lists_those_that_it_has(copy, refusal, tmp_path):
    source = copy("zero1_fp32")
    shutil.copytree(source / TAG, source / "best")
    assert f"give one of its folders: {source.name}" in refusal(tmp_path)
    (source / "latest").write_text("gone")
    assert "names 'gone', which is no checkpoint" in refusal(source)
    (source / "latest").unlink()
    assert f"give one of its folders: best, {TAG}" in refusal(source)
    assert "is not a folder" in refusal(source / "zero_to_fp32.py")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("sgd", "its optimizer is SGD; only its weights can be kept"),
        ("radam", "its optimizer is RAdam"),
        ("amsgrad", "its optimizer is amsgrad"),
        ("without_zero", "was saved without ZeRO"),
        ("pipeline", "is a tensor- or pipeline-parallel shard; merge it with"),
        ("experts", "holds a share of MoE experts; merge it with"),
    ],
)
def test_other_kinds_of_state_are_refused(saved, refusal, name, words):
    assert words in refusal(saved / name)


def as_lion(contents):
    """As DeepSpeedCPULion leaves it, which keeps Adam's arrays and never writes the second."""
    saved = contents["optimizer_state_dict"]["base_optimizer_state"]
    elastic = isinstance(saved, list)
    for state in saved if elastic else saved["state"].values():
        state["exp_avg_sq"].zero_()
    for group in () if elastic else saved["param_groups"]:
        del group["eps"]


@pytest.mark.parametrize("name", ["zero1_fp32", "zero2_elastic"])
def test_a_scripts_own_lion_is_not_taken_for_adam(copy, refusal, name):
    source = copy(name)
    for path in source.glob("*/*optim_states.pt"):
        edit(path, as_lion)
    assert "Lion" in refusal(source)


def test_amsgrad_is_refused_where_ds_to_universal_has_dropped_its_maximum(copy, refusal):
    source = copy("zero2_aligned_universal")
    path = source / "merged/zero/optimizer_state.pt"
    edit(path, lambda contents: contents["param_groups"][0].update(amsgrad=True))
    assert "its optimizer is amsgrad" in refusal(source)


def test_a_universal_checkpoint_that_deepspeed_has_scrambled_is_refused(saved, refusal):
    source = saved / "zero2_fp16_round_robin_universal"
    merged = torch.load(source / "merged/zero/large.weight/fp32.pt")["param"]
    true = torch.load(saved / "zero2_fp16_round_robin.pt")[SAVED_AT]["large.weight"]["master"]
    assert not torch.equal(merged, true)
    assert "round_robin_gradients" in refusal(source)


def test_one_stage_of_a_pipeline_is_not_taken_for_the_model(copy, refusal):
    source = copy("pipeline")
    for path in source.glob("*/*mp_rank_01*"):
        path.unlink()
    assert "a model in 2 tensor- or pipeline-parallel shards" in refusal(source)


def test_state_that_was_swapped_to_nvme_is_refused(copy, refusal):
    source = copy("zero3_bf16") / TAG
    (source / "offloaded_tensors").mkdir()
    assert "as NVMe swap files" in refusal(source)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "is missing": Path.unlink,
    "is truncated or damaged: it has 0 bytes": lambda path: path.write_bytes(b""),
    "is truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "is damaged: bytes": flip_a_bit,
    "is only a Git LFS pointer; run `git lfs pull`": lambda path: path.write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("zero2_elastic", f"{TAG}/{RANK_1}"),
        ("zero3_fp16_offload", f"{TAG}/{RANK_1}"),
        ("bf16_optimizer_universal", "merged/zero/large.weight/exp_avg.pt"),
    ],
)
def test_a_bad_file_is_named(copy, refusal, name, file, words):
    source = copy(name)
    DAMAGE[words](source / file)
    assert f"'{source / file}' {words}" in refusal(source)


def test_a_truncated_file_of_the_unzipped_format_is_named(copy, refusal):
    path = next(copy("zero2_unzipped").glob("*/*optim_states.pt"))
    os.truncate(path, path.stat().st_size - 1)
    assert f"'{path}' is truncated" in refusal(path.parent)


def test_files_of_two_saves_are_refused(saved, copy, refusal):
    source = copy("zero1_fp16_two_ranks") / TAG
    shutil.copy(source / RANK_1, source / RANK_1.replace("rank_1", "rank_2"))
    assert "is beyond the 2 ranks" in refusal(source)
    (source / RANK_1.replace("rank_1", "rank_2")).unlink()
    shutil.copy(saved / "zero2_elastic" / TAG / RANK_1, source)
    assert f"{RANK_1}' is of step 5 on 2 ranks, but" in refusal(source)
    (source / "mp_rank_00_model_states.pt").unlink()
    assert "lacks mp_rank_00_model_states.pt" in refusal(source)


def test_a_failure_while_writing_leaves_nothing(copy, refusal, monkeypatch):
    source = copy("zero1_fp32") / TAG
    write = command._write

    def shrink_first(*arguments):
        os.truncate(next(source.glob("*optim_states.pt")), MIB)
        write(*arguments)

    monkeypatch.setattr(command, "_write", shrink_first)
    assert "has shrunk during the import" in refusal(source)


def test_a_terminated_import_leaves_nothing(saved, out, monkeypatch):
    monkeypatch.setattr(values.Window, "read", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert command.main([str(saved / "zero1_fp32"), str(out)]) == 130
    assert not out.parent.exists()


def test_only_the_remains_of_a_killed_import_are_replaced(saved, convert, out, capsys):
    out.mkdir(parents=True)
    remains = out / "farstep-0123456789abcdef.00000.safetensors"
    remains.touch()
    convert(saved / "zero1_fp32")
    assert not remains.exists()
    before = inspect(out)
    assert command.main([str(saved / "unstepped"), str(out)]) == 1
    assert "exists and is not an empty folder" in capsys.readouterr().err
    assert inspect(out) == before
