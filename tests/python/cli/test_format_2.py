"""The stored examples of checkpoint format 2, and a reader written from its description alone.

Each folder in tests/data/format-2 is of two steps with random gradients, in which "idle" had none.
Its expected.safetensors has what `read_state` gave then. Never regenerate them from newer code.
"""

import json
import shutil
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import farstep
from servers import run_command
from tensors import randn, step_with

FORMAT_2 = Path(__file__).parents[2] / "data" / "format-2"
# For each folder: the optimizer's class and options, and each tensor's shape and group.
EXAMPLES = {
    "adam": (
        "AdamW",
        {"average": 0.75},
        {
            "int8": ((7, 37), {"moments": "int8"}),
            "amsgrad": ((3,), {"moments": "bf16", "amsgrad": True}),
            "idle": ((2,), {}),
        },
    ),
    "sgd": ("SGD", {}, {"plain": ((2,), {}), "bf16": ((3,), {"momentum": 0.9, "moments": "bf16"})}),
    "lion": ("Lion", {}, {"fp32": ((3,), {})}),
    "adagrad": ("Adagrad", {"moments": "int8"}, {"int8": ((5,), {})}),
}
MOMENTS = {
    "RULE_ADAM": ["exp_avg", "exp_avg_sq"],
    "RULE_AMSGRAD": ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"],
    "RULE_SGD": [],
    "RULE_MOMENTUM_SGD": ["momentum_buffer"],
    "RULE_LION": ["exp_avg"],
    "RULE_ADAGRAD": ["sum"],
}
each_example = pytest.mark.parametrize("example", EXAMPLES)


def start(make, example):
    kind, options, tensors = EXAMPLES[example]
    params = {name: randn(*shape) for name, (shape, _) in tensors.items()}
    groups = [{"params": [(name, params[name])], **own} for name, (_, own) in tensors.items()]
    return params, make(groups, kind=getattr(farstep, kind), **options)


def states(params, optimizer):
    return {
        f"{name}.{key}": torch.as_tensor(value)
        for name, p in params.items()
        for key, value in optimizer.read_state(p).items()
    }


def recorded(example):
    return load_file(FORMAT_2 / example / "expected.safetensors")


def int8_element(data, index, signed):
    block, within = data[index // 256 * 288 :], index % 256
    (row, k), group = divmod(within // 16, 4), within % 16
    (header,) = struct.unpack_from("<H", block, 2 * group)
    lowest, shift = header >> 3 << 18, (header & 7) + 16
    code = block[32 + 64 * row + 4 * group + k]
    sign, code = divmod(code, 128) if signed else (0, code)
    bits = lowest + ((code - 1) << shift) if code else 0
    return struct.unpack("<f", struct.pack("<I", sign << 31 | bits))[0]


def take_array(data, size, stored_as, signed):
    """Returns the values, and the bytes after them."""
    if stored_as == "MOMENTS_INT8":
        values = torch.tensor([int8_element(data, index, signed) for index in range(size)])
        return values, data[-(-size // 256) * 288 :]
    dtype = torch.bfloat16 if stored_as == "MOMENTS_BF16" else torch.float32
    values = torch.frombuffer(bytearray(data), dtype=dtype, count=size).float()
    return values, data[-(-size * dtype.itemsize // 4) * 4 :]


def read_by_hand(folder):
    manifest, found = json.loads((folder / "manifest.json").read_text()), {}
    assert manifest["format"] == 2
    shards = (load_file(folder / shard["file"]) for shard in manifest["shards"])
    entries = {key: value for shard in shards for key, value in shard.items()}
    for tensor, step in zip(manifest["tensors"], manifest["progress"]["tensor_steps"], strict=True):
        name, shape = tensor["name"], torch.Size(map(int, tensor["shape"]))
        arrays = dict.fromkeys(["master", "average"][: 1 + tensor.get("average", 0)])
        arrays |= dict.fromkeys(MOMENTS[tensor.get("rule", "RULE_ADAM")], tensor.get("moments"))
        entry = entries[f"{name}[0:{shape.numel()}]"]
        if any(arrays.values()):
            assert (entry.dtype, entry.dim()) == (torch.uint8, 1)
        else:
            assert (entry.dtype, entry.shape) == (torch.float32, (len(arrays), shape.numel()))
        data = entry.numpy().tobytes()
        for key, stored_as in arrays.items():
            signed = key in ("exp_avg", "momentum_buffer")
            values, data = take_array(data, shape.numel(), stored_as, signed)
            found[f"{name}.{key}"] = values.view(shape)
        assert not data
        found[f"{name}.step"] = torch.tensor(int(step))
        if "average" in arrays and step == "0":
            found[f"{name}.average"] = found[f"{name}.master"]
    return found


@each_example
def test_a_stored_checkpoint_loads(adamw, example):
    params, optimizer = start(adamw, example)
    optimizer.load(FORMAT_2 / example)
    expected = recorded(example)
    torch.testing.assert_close(states(params, optimizer), expected, rtol=0, atol=0)
    for name, p in params.items():
        assert torch.equal(p, expected[f"{name}.master"].bfloat16())


@each_example
def test_stored_and_new_files_are_as_documented(adamw, example, tmp_path):
    torch.testing.assert_close(read_by_hand(FORMAT_2 / example), recorded(example), rtol=0, atol=0)
    params, optimizer = start(adamw, example)
    for p in params.values():
        p.grad = torch.randn_like(p) * 10 ** (3 * torch.rand_like(p))
    optimizer.step()
    optimizer.save(tmp_path)
    torch.testing.assert_close(read_by_hand(tmp_path), states(params, optimizer), rtol=0, atol=0)


def test_verify_notices_a_changed_byte_of_int8_moments(tmp_path):
    shutil.copytree(FORMAT_2 / "adagrad", tmp_path, dirs_exist_ok=True)
    assert "is whole: step 2, 308 B" in run_command("checkpoint", "verify", tmp_path).stdout
    (shard,) = tmp_path.glob("farstep-*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    assert "1 of 1 shards cannot be loaded" in run_command("checkpoint", "verify", tmp_path).stderr


def test_a_default_job_still_saves_format_1(adamw, tmp_path):
    optimizer = adamw([("p", randn(3))], moments="fp32", average=None)
    step_with(optimizer, 1)
    optimizer.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["format"] == 1
    assert manifest["tensors"] == [{"name": "p", "shape": ["3"], "dtype": "DTYPE_BF16"}]
    assert manifest["shards"][0]["ranges"][0].keys() == {"size", "offset", "xxh3"}
