"""The adapters, against stand-ins with the engines' calls, and the files of `save_pretrained`."""

import json
from types import SimpleNamespace

import pytest
import torch
from published import assert_equal
from safetensors.torch import load_file
from torch import nn

import farstep
import pretrained
from farstep.engines import VllmWorker, update_sglang, update_vllm


class Worker(VllmWorker):
    device = torch.device("cpu")

    def __init__(self, config):
        self.model_config = SimpleNamespace(hf_config=config, quantization=None)
        self.loaded = {}

    def get_model(self):
        return SimpleNamespace(load_weights=self.loaded.update)


class Vllm:
    """`between` runs before each worker's call."""

    def __init__(self, config, between=lambda method, rank: None):
        self.workers, self.between, self.resets = [Worker(config), Worker(config)], between, 0

    def collective_rpc(self, method, args=()):
        results = []
        for rank, worker in enumerate(self.workers):
            self.between(method, rank)
            results.append(getattr(worker, method)(*json.loads(json.dumps(args))))
        return json.loads(json.dumps(results))

    def reset_prefix_cache(self):
        self.resets += 1
        return True


class OlderSglang:
    def __init__(self, config):
        self.tokenizer_manager = SimpleNamespace(model_config=SimpleNamespace(hf_config=config))
        self.loaded, self.calls, self.answer = {}, [], (True, "Success")

    def update_weights_from_tensor(self, named_tensors, load_format=None, flush_cache=True):
        self.loaded.update(named_tensors)
        self.calls.append("flush" if flush_cache else "load")
        return self.answer


class Sglang(OlderSglang):
    def begin_weight_update(self):
        self.calls.append("begin")
        return True, "Success"

    def end_weight_update(self):
        self.calls.append("end")
        return True, "Success"


def stored(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("kind", ["tied llama", "mixtral"])
def test_engines_get_what_the_files_would_have(start_job, tmp_path, kind):
    model = pretrained.save(kind, tmp_path / "first", torch.bfloat16)
    job = start_job(nn.ModuleDict({"network": model}))
    llm, engine, older = Vllm(model.config), Sglang(model.config), OlderSglang(model.config)
    for step in (1, 2):
        job.step()
        assert update_vllm(llm, job.servers, job=job.name) == llm.resets == step
        engine.calls.clear()
        assert [update_sglang(each, job.reader()) for each in (engine, older)] == [step, step]
    expected = stored(model, tmp_path / "last")
    assert (expected.keys() <= model.state_dict().keys()) == (kind != "mixtral")
    for each in (*llm.workers, engine, older):
        assert_equal(each.loaded, expected)
    assert engine.calls == ["begin", *["load"] * (len(engine.calls) - 3), "flush", "end"]


def test_vllms_workers_end_with_the_same_step(start_job, tmp_path):
    model = pretrained.save("llama", tmp_path / "first", torch.bfloat16)
    job, faults = start_job(model), ["farstep_lease", "farstep_load"]
    job.step()

    def overtake(method, rank):
        if rank == 1 and faults[:1] == [method]:
            job.step()
            if faults.pop(0) == "farstep_load":
                with job.reader().snapshot():
                    job.step()

    llm = Vllm(model.config, overtake)
    assert update_vllm(llm, job.servers, job=job.name) == 4
    for worker in llm.workers:
        assert_equal(worker.loaded, stored(model, tmp_path / "last"))


def test_what_an_engine_cannot_take_is_refused(start_job, tmp_path):
    llama, gpt2 = (pretrained.save(kind, tmp_path / kind) for kind in ("llama", "gpt2"))
    adapter = nn.ModuleDict({"proj": nn.ModuleDict({"lora_A": nn.Linear(2, 2)})})
    for model, message in ((adapter, "PEFT"), (gpt2, "has no tensor")):
        job, engine = start_job(model), Sglang(llama.config)
        job.step()
        with pytest.raises(farstep.UsageError, match=message):
            update_sglang(engine, job.reader())
        assert engine.calls == []
    engine, llm = Sglang(gpt2.config), Vllm(gpt2.config)
    engine.answer = False, "out of memory"
    with pytest.raises(farstep.Error, match="out of memory"):
        update_sglang(engine, job.reader())
    assert engine.calls == ["begin", "load", "end"]
    llm.workers[1].model_config.quantization = "fp8"
    with pytest.raises(farstep.UsageError, match="quantized"):
        update_vllm(llm, job.servers, job=job.name)
    assert llm.workers[0].loaded == {}
