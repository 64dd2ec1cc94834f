"""`farstep checkpoint inspect` and `export`, with Transformers as the reader."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from state_kinds import KINDS
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

import pretrained
from servers import CHUNK, run_command
from tensors import DTYPES, ones, randn, randomize_gradients, step_with


def export(tmp_path, *flags):
    return run_command("checkpoint", "export", tmp_path / "saved", tmp_path / "out", *flags)


def fine_tune(adamw, tmp_path, model, prefix="", frozen="norm", **options):
    for name, p in model.named_parameters():
        p.requires_grad_(frozen not in name)
    optimizer = adamw(model.named_parameters(prefix), lr=0.01, **options)
    model(pretrained.TOKENS).logits.float().square().mean().backward()
    optimizer.step()
    optimizer.save(tmp_path / "saved")
    return optimizer


def assert_reads_as(model, folder):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flag", "dtype"), [*zip(("bf16", "fp16", "fp32"), DTYPES, strict=True), (None, None)]
)
def test_the_weights_are_the_rounded_masters(adamw, layouts, tmp_path, flag, dtype):
    params = {"odd": randn(3), "large": randn(3, CHUNK - 1), "wide": randn(dtype=torch.float32)}
    optimizer = adamw(params.items(), servers=layouts["three_servers"])
    step_with(optimizer, 1)
    optimizer.save(tmp_path / "saved")
    assert export(tmp_path, *(["--dtype", flag] if flag else [])).returncode == 0
    expected = {
        name: optimizer.read_state(p)["master"].to(dtype or p.dtype) for name, p in params.items()
    }
    exported = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
    assert "is not empty" in export(tmp_path).stderr


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_kind_gives_its_masters_and_its_average_if_it_has_one(adamw, tmp_path, kind):
    params = {"odd": randn(3), "large": randn(CHUNK + 259), "idle": randn(5)}
    optimizer = adamw(params.items(), **kind.options)
    randomize_gradients([params["odd"], params["large"]])
    optimizer.step()
    optimizer.save(tmp_path / "saved")
    states = {name: optimizer.read_state(p) for name, p in params.items()}

    def assert_exports(key, *flags):
        assert export(tmp_path, "--dtype=fp32", *flags).returncode == 0
        exported = load_file(tmp_path / "out/model.safetensors")
        expected = {name: state[key] for name, state in states.items()}
        torch.testing.assert_close(exported, expected, rtol=0, atol=0)
        shutil.rmtree(tmp_path / "out")

    assert_exports("master")
    if kind.average:
        assert_exports("average", "--average")
        assert torch.equal(states["idle"]["average"], params["idle"].float())
        assert not torch.equal(states["odd"]["average"], states["odd"]["master"])
        assert "to another folder" in export(tmp_path, "--average", "--optimizer").stderr
    else:
        assert re.search("'odd' .* has no moving average", export(tmp_path, "--average").stderr)
    assert not (tmp_path / "out").exists()


def test_from_pretrained_reads_the_averaged_model(adamw, tmp_path):
    model = pretrained.save("tied llama", tmp_path / "base", torch.bfloat16)
    optimizer = fine_tune(adamw, tmp_path, model, average=0.5)
    done = export(tmp_path, "--average", "--base", tmp_path / "base")
    assert "wrote the average at step 1" in done.stdout
    with optimizer.averaged_weights():
        assert_reads_as(model, tmp_path / "out")


@pytest.mark.parametrize("kind", ["llama", "tied llama", "gpt2"])
@pytest.mark.parametrize("prefix", ["", "module._orig_mod"])
def test_from_pretrained_reads_the_trained_model(adamw, tmp_path, kind, prefix):
    pretrained.save(kind, tmp_path / "base", torch.bfloat16)
    (tmp_path / "base/tokenizer.json").write_text("{}")
    model = pretrained.from_pretrained(tmp_path / "base")
    fine_tune(adamw, tmp_path, model, prefix, frozen="attn")
    config = json.loads((tmp_path / "base/config.json").read_text())
    if prefix:
        del config["dtype"]
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.safetensors.unfinished").touch()
    assert export(tmp_path, "--base", tmp_path / "base").returncode == 0
    assert_reads_as(model, tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize("kind", ["tied llama", "gpt2"])
def test_older_files_with_a_tie_stored_twice_or_without_a_prefix(adamw, tmp_path, kind):
    model = pretrained.save(kind, tmp_path / "base", max_shard_size="1GB")
    stored = model.transformer if kind == "gpt2" else model
    tensors = {name: value.clone() for name, value in stored.state_dict().items()}
    save_file(tensors, tmp_path / "base/model.safetensors", {"format": "pt"})
    fine_tune(adamw, tmp_path, model, frozen="mlp")
    assert export(tmp_path, "--base", tmp_path / "base").returncode == 0
    assert_reads_as(model, tmp_path / "out")


def test_a_tokenizers_folders_come_along_and_other_folders_do_not(adamw, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    fine_tune(adamw, tmp_path, pretrained.save("llama", base))
    templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    words = Tokenizer(WordLevel({"a": 0}, unk_token="a"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=templates)
    for folder in (".", "decoder_tokenizer", "checkpoint-5"):
        tokenizer.save_pretrained(base / folder)
    (base / "checkpoint-5/optimizer.pt").touch()
    (base / "runs").mkdir()
    assert export(tmp_path, "--base", base).returncode == 0
    for folder in (out, out / "decoder_tokenizer"):
        assert PreTrainedTokenizerFast.from_pretrained(folder).chat_template == templates
    assert not {"checkpoint-5", "runs"} & {path.name for path in out.iterdir()}


def test_a_tensor_that_the_base_lacks_must_be_declared(adamw, tmp_path):
    model = pretrained.save("llama", tmp_path / "base")
    model.extra = ones(2)
    fine_tune(adamw, tmp_path, model)
    assert "the base has no tensor 'extra'" in export(tmp_path, "--base", tmp_path / "base").stderr
    assert export(tmp_path, "--base", tmp_path / "base", "--new", "ex*").returncode == 0
    assert "extra" in load_file(tmp_path / "out/model.safetensors")


def test_positions_are_no_names_but_can_be_inspected(adamw, tmp_path):
    optimizer = adamw([ones(2, 3)])
    step_with(optimizer, 1)
    optimizer.save(tmp_path / "saved")
    assert "named_parameters()" in export(tmp_path).stderr
    assert not (tmp_path / "out").exists()
    report = json.loads(run_command("checkpoint", "inspect", tmp_path / "saved", "--json").stdout)
    assert (report["step"], report["parameters"]) == (1, 6)
    state = {"step": 1, "rule": "adam", "moments": "fp32", "average": False}
    assert report["tensors"] == [{"name": "parameter 0", "dtype": "bf16", "shape": [2, 3], **state}]
    assert "bf16[2, 3]" in run_command("checkpoint", "inspect", tmp_path / "saved").stdout
