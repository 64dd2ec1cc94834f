"""A job that starts from files, with its model built on the meta device."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import farstep
from farstep._loading import pretrained
from pretrained import KINDS, TOKENS, from_pretrained, logits_of, on_meta, save
from tensors import assert_state, step_with

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that pieces end inside rows, and cross from one expert's tensor into the next."""
    monkeypatch.setattr(pretrained, "_PIECE", 500)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def linear(tmp_path):
    """A file of fp32 weights that bf16 cannot hold, and a model for it."""
    path = tmp_path / "weights.safetensors"
    save_file({"weight": torch.full((2, 3), 1.001), "bias": torch.full((2,), 2.001)}, path)
    return path, nn.Linear(3, 2, device="meta", dtype=torch.bfloat16)


@pytest.mark.parametrize("kind", KINDS)
def test_logits_are_those_of_from_pretrained_and_masters_those_of_the_file(
    adamw, servers, tmp_path, kind, capfd
):
    saved = save(kind, tmp_path)
    assert (tmp_path / INDEX).exists()
    model = on_meta(tmp_path)
    optimizer = adamw(model.named_parameters(), servers=servers, init_from=tmp_path)
    assert "Loading: 100%" in capfd.readouterr().err
    assert torch.equal(logits_of(model), logits_of(from_pretrained(tmp_path)))
    for p, original in zip(model.parameters(), saved.parameters(), strict=True):
        assert torch.equal(optimizer.read_state(p)["master"], original)
    tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert tied == model.config.tie_word_embeddings

    model.train()(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    assert optimizer.last_step.bytes_pushed == sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize("in_file", [torch.bfloat16, torch.float16])
def test_a_single_file_of_16_bit_weights_in_the_layout_of_memory(adamw, tmp_path, in_file):
    save("mixtral", tmp_path, in_file, max_shard_size="1GB", save_original_format=False)
    model = on_meta(tmp_path, torch.float32)
    adamw(model.parameters(), init_from=str(tmp_path / "model.safetensors"))
    assert torch.equal(logits_of(model), logits_of(from_pretrained(tmp_path, torch.float32)))


def test_a_file_without_the_models_prefix(adamw, tmp_path):
    saved = save("gpt2", tmp_path / "whole")
    saved.transformer.save_pretrained(tmp_path / "base")
    model = on_meta(tmp_path / "whole", torch.float32)
    adamw(model.parameters(), init_from=tmp_path / "base")
    assert torch.equal(logits_of(model), logits_of(saved))


def test_tensors_that_transformers_splits_or_transposes(adamw, tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    saved = save("llama", tmp_path)
    state = saved.state_dict()
    for layer in (f"model.layers.{index}" for index in range(2)):
        parts = [state.pop(f"{layer}.self_attn.{name}_proj.weight") for name in "qkv"]
        state[f"{layer}.self_attn.qkv.weight"] = torch.cat(parts)
        state[f"{layer}.mlp.turned"] = state.pop(f"{layer}.mlp.up_proj.weight").t().contiguous()
    save_file(state, tmp_path / "model.safetensors")
    rules = [
        loading.WeightConverter("qkv", ["q_proj", "k_proj", "v_proj"], [loading.Split(0)]),
        loading.WeightConverter("turned", "up_proj.weight", [loading.Transpose()]),
    ]
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda _: rules)
    model = on_meta(tmp_path, torch.float32)
    adamw(model.parameters(), init_from=tmp_path)
    assert torch.equal(logits_of(model), logits_of(saved))

    rules[1].operations = [loading.Interleave()]
    with pytest.raises(farstep.UsageError, match=r"up_proj.*Interleave.*save_original_format"):
        adamw(model.parameters(), init_from=tmp_path)


def test_frozen_tensors_and_those_outside_the_optimizer_are_filled_too(adamw, tmp_path):
    save("mixtral", tmp_path)
    model = on_meta(tmp_path)
    model.model.layers[0].requires_grad_(False)
    groups = [{"params": layer.parameters()} for layer in model.model.layers]
    adamw(groups, init_from=farstep.Pretrained(tmp_path, torch.compile(model)))
    assert torch.equal(logits_of(model), logits_of(from_pretrained(tmp_path)))


def test_after_to_empty_rope_is_rebuilt_and_an_untied_head_is_an_error(adamw, tmp_path):
    save("llama", tmp_path / "untied")
    model = on_meta(tmp_path / "untied").to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.fill_(7)
    adamw(model.parameters(), init_from=tmp_path / "untied")
    assert torch.equal(logits_of(model), logits_of(from_pretrained(tmp_path / "untied")))

    save("tied llama", tmp_path / "tied")
    model = on_meta(tmp_path / "tied").to_empty(device="cpu")
    with pytest.raises(farstep.UsageError, match=r"'lm_head\.weight' unfilled.*to_empty"):
        adamw(model.parameters(), init_from=tmp_path / "tied")


def test_a_new_layer_keeps_its_values_if_it_is_listed(adamw, linear):
    path, model = linear
    model.head = nn.Linear(2, 2, bias=False, device="meta")
    with pytest.raises(farstep.UsageError, match=r"'head\.weight' unfilled"):
        adamw(model.parameters(), init_from=path)
    origin = farstep.Pretrained(path, keep="head.*")
    with pytest.raises(farstep.UsageError, match=r"'head\.weight', which is on the meta device"):
        adamw(model.parameters(), init_from=origin)
    assert model.weight.is_meta

    model.head.weight = nn.Parameter(torch.full((2, 2), 5.0))
    optimizer = adamw(model.parameters(), init_from=origin)
    step_with(optimizer, 1)
    assert_state(optimizer, model.weight, master=0.901)
    assert_state(optimizer, model.head.weight, master=4.9)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.scalar = nn.Parameter(torch.tensor(3.0))
        self.empty = nn.Parameter(torch.ones(0, 2))
        self.scalar.note = "kept"
        self.register_buffer("mask", torch.ones(3, 3).tril().bool(), persistent=False)


class Resettable(Masked):
    def reset_parameters(self):
        self.mask.copy_(torch.ones(3, 3).tril())
        nn.init.zeros_(self.scalar)


class HalfResettable(Masked):
    def reset_parameters(self):
        self.mask[0] = True


def test_a_plain_modules_buffers_come_from_the_file_or_from_reset_parameters(adamw, tmp_path):
    saved = Masked()
    saved.norm(torch.randn(8, 3))
    save_file(saved.state_dict(), tmp_path / "any name.safetensors")
    with torch.device("meta"):
        model, *hopeless = Resettable(), Masked(), HalfResettable()
    adamw(model.parameters(), init_from=tmp_path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert torch.equal(model.mask, saved.mask)
    assert model.scalar.note == "kept"
    for model in hopeless:
        with pytest.raises(farstep.UsageError, match=r"buffer 'mask'.*reset_parameters"):
            adamw(model.parameters(), init_from=tmp_path)


def test_a_recurrent_layer(adamw, tmp_path):
    saved, model = nn.LSTM(3, 4), nn.LSTM(3, 4, device="meta")
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    adamw(model.parameters(), init_from=tmp_path)
    assert torch.equal(*(each(torch.ones(2, 3))[0] for each in (model, saved)))


def test_tied_tensors_that_differ_in_the_file_are_refused(adamw, tmp_path):
    state = {name: p.clone() for name, p in save("tied llama", tmp_path).state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    adamw(on_meta(tmp_path).parameters(), init_from=tmp_path)
    state["lm_head.weight"][-1, -1] += 1
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(farstep.UsageError, match=r"'lm_head\.weight' are tied in the model"):
        adamw(on_meta(tmp_path).parameters(), init_from=tmp_path)


def test_a_meta_tensor_that_is_only_an_attribute_is_an_error(adamw, linear):
    path, model = linear
    model.table = torch.ones(3, device="meta")
    with pytest.raises(farstep.UsageError, match="'table', which is on the meta device"):
        adamw(model.parameters(), init_from=path)


def test_masters_keep_their_precision_when_the_job_is_opened_again(adamw, linear):
    path, model = linear
    optimizer = adamw(model.named_parameters(), init_from=path)
    model.weight.data[0] = 5
    model.bias.data = model.bias.data.float()
    step_with(optimizer, 1)
    assert_state(optimizer, model.weight, master=[[4.9], [0.901]])
    assert_state(optimizer, model.bias, master=1.9)


def test_a_resumed_job_takes_only_its_frozen_tensors_from_the_file(adamw, server, linear):
    path, _ = linear
    for steps in (1, 2):
        model = nn.Linear(3, 2, device="meta", dtype=torch.bfloat16)
        model.bias.requires_grad_(False)
        options = {"servers": server.address, "job": "tuned", "resume": "auto", "init_from": path}
        optimizer = adamw(model.named_parameters(), **options)
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
        assert_state(optimizer, model.weight, step=steps, master=1.001 - 0.1 * steps)
        assert model.bias.tolist() == [2, 2]
        optimizer.close(delete=steps == 2)


def test_a_list_of_parameters_needs_the_model(adamw, linear):
    path, model = linear
    with pytest.raises(farstep.UsageError, match=r"farstep\.Pretrained\(path, model\)"):
        adamw(list(model.parameters()), init_from=path)


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


def drop_expert(folder):
    index = json.loads((folder / INDEX).read_text())
    del index["weight_map"]["model.layers.1.block_sparse_moe.experts.3.w2.weight"]
    (folder / INDEX).write_text(json.dumps(index))


def only_pickles(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin").touch()


DAMAGE = {
    r"00001-of.*cut short": lambda folder: rewrite(first_shard(folder), lambda data: data[:-1]),
    r"00001-of.*No such file": lambda folder: first_shard(folder).unlink(),
    r"git lfs pull": lambda folder: first_shard(folder).write_text("version https://git-lfs.x/\n"),
    r"a pickle": lambda folder: torch.save({}, first_shard(folder)),
    r"has no such tensor": lambda folder: save_file({"x": torch.ones(1)}, first_shard(folder)),
    r"as JSON.*line": lambda folder: rewrite(folder / INDEX, lambda data: data[:-9]),
    r'no "weight_map"': lambda folder: (folder / INDEX).write_text("[]"),
    r"down_proj' has shape \[12, 16, 24\] in the model, but \[11, 16, 24\]": drop_expert,
    r"pytorch_model\.bin.*save_pretrained": only_pickles,
    r"no file or folder.*snapshot_download": lambda folder: folder.rename(folder.with_name("x")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_named_before_anything_changes(adamw, tmp_path, message):
    folder = tmp_path / "model"
    save("mixtral", folder)
    model = on_meta(folder)
    DAMAGE[message](folder)
    with pytest.raises(farstep.UsageError, match=message):
        adamw(model.parameters(), init_from=folder)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_quantized_weights_are_refused(adamw, linear):
    path, model = linear
    save_file({"weight": torch.ones(2, 3, dtype=torch.int8), "bias": torch.ones(2)}, path)
    with pytest.raises(farstep.UsageError, match=r"'weight' is I8 .* quantized"):
        adamw(model.parameters(), init_from=path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_a_windows_editor_saves_it(adamw, tmp_path, encoding):
    saved = save("llama", tmp_path)
    rewrite(tmp_path / INDEX, lambda data: data.decode().replace("\n", "\r\n").encode(encoding))
    model = on_meta(tmp_path, torch.float32)
    adamw(model.parameters(), init_from=tmp_path)
    assert torch.equal(logits_of(model), logits_of(saved))
