"""LLaMA-Factory and Axolotl, each in an environment with its own pins: ./dev test-tools."""

import json
import os
import subprocess
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

import farstep
from pretrained import SIZES

pytestmark = [pytest.mark.tools, pytest.mark.timeout(1200)]

TEXT = Path(__file__).resolve().parents[3] / "examples/data/lighthouse.txt"
STEPS, SAVE_EVERY = 40, 20
OFFLINE = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "AXOLOTL_DO_NOT_TRACK")
# As the offload configs that both tools ship.
DEEPSPEED = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_allow_untested_optimizer": True,
    "wall_clock_breakdown": False,
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 2,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "allgather_partitions": True,
        "overlap_comm": True,
        "reduce_bucket_size": "auto",
        "contiguous_gradients": True,
        "round_robin_gradients": True,
    },
}
STAGE_3 = {
    "stage": 3,
    "offload_optimizer": {"device": "cpu", "pin_memory": True},
    "offload_param": {"device": "cpu", "pin_memory": True},
    "stage3_prefetch_bucket_size": "auto",
    "stage3_param_persistence_threshold": "auto",
    "stage3_max_live_parameters": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_gather_16bit_weights_on_model_save": True,
}
COMMON = {
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.005,
    "max_steps": STEPS,
    "save_steps": SAVE_EVERY,
    "logging_steps": 1,
    "warmup_steps": 2,
    "output_dir": "out",
    "seed": 42,
}
LLAMAFACTORY = COMMON | {
    "model_name_or_path": "../model",
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "full",
    "dataset_dir": "..",
    "dataset": "lines",
    "template": "alpaca",
    "cutoff_len": 128,
    "per_device_train_batch_size": 2,
    "lr_scheduler_type": "cosine",
    "use_cpu": True,
    "report_to": "none",
}
AXOLOTL = COMMON | {
    "base_model": "../model",
    "datasets": [{"path": "../lines.json", "ds_type": "json", "type": "alpaca"}],
    "dataset_num_proc": 1,
    "dataloader_num_workers": 0,
    "sequence_len": 256,
    "micro_batch_size": 2,
    "num_epochs": 40,
    "optimizer": "adamw_torch",
    "lr_scheduler": "cosine",
    "bf16": False,
    "auto_resume_from_checkpoints": True,
}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
LORA |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o")}  # They need a GPU.
LORA |= {"peft_init_lora_weights": "olora"}  # Axolotl does not seed a random start.
TORCHRUN = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"}
# The environment, its command, the YAML, variables, and the config's ZeRO block if it is another.
CASES = {
    "llamafactory": ("llamafactory", "llamafactory-cli", LLAMAFACTORY, {}, STAGE_3),
    "llamafactory-lora-torchrun": (
        *("llamafactory", "llamafactory-cli"),
        *(LLAMAFACTORY | {"finetuning_type": "lora"}, TORCHRUN, None),
    ),
    "axolotl": ("axolotl", "axolotl", AXOLOTL, {}, None),
    "axolotl-lora": ("axolotl", "axolotl", AXOLOTL | LORA | {"sample_packing": True}, {}, STAGE_3),
}


@pytest.fixture
def folder(tmp_path):
    """With a tiny Llama, and instructions for it in the form that both tools read."""
    import tokenizers
    import transformers

    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train([str(TEXT)], 400, show_progress=False, special_tokens=["<pad>", "<s>", "</s>"])
    bpe.save(str(tmp_path / "bpe.json"))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "bpe.json"), **special
    )
    tokenizer.save_pretrained(tmp_path / "model")
    config = transformers.LlamaConfig(**SIZES | {"vocab_size": 400, "initializer_range": 0.1})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    words = TEXT.read_text().split()
    parts = [" ".join(words[start : start + 5]) for start in range(0, 400, 5)]
    rows = [{"instruction": a, "input": "", "output": b} for a, b in pairwise(parts)]
    (tmp_path / "lines.json").write_text(json.dumps(rows))
    (tmp_path / "dataset_info.json").write_text('{"lines": {"file_name": "lines.json"}}')
    return tmp_path


class Training:
    """One command on one YAML, which can be started several times."""

    def __init__(self, folder, words, settings, environment):
        self.folder, self._words, self._environment = folder, words, environment
        folder.mkdir()
        (folder / "train.yaml").write_text(yaml.safe_dump(settings))

    def run(self, kill_when=lambda: False):
        """Returns its output."""
        with (self.folder / "log").open("w") as log:
            process = subprocess.Popen(
                [*self._words, "train", "train.yaml"],
                cwd=self.folder,
                env=self._environment,
                stdout=log,
                stderr=log,
            )
        try:
            while process.poll() is None and not kill_when():
                time.sleep(0.005)
        finally:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                for each in [*parent.children(recursive=True), parent]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
        output = (self.folder / "log").read_text()
        assert process.wait() == 0 or kill_when(), output
        return output

    def state_file(self, step):
        return self.folder / f"out/checkpoint-{step}/trainer_state.json"

    def has_saved(self, step):
        """The Trainer writes that file last."""
        file = self.state_file(step)
        return file.is_file() and file.read_text().endswith("}\n")

    def logged(self, key):
        history = json.loads(self.state_file(STEPS).read_text())["log_history"]
        return [float(entry[key]) for entry in history if key in entry]

    def weights(self):
        (file,) = self.folder.glob("out/*model.safetensors")
        return load_file(file)


@pytest.mark.parametrize("case", CASES)
def test_a_tool_trains_is_killed_and_resumes_from_its_own_yaml(case, folder, start_server):
    stack, command, settings, variables, zero = CASES[case]
    programs = Path(os.environ["FARSTEP_TEST_STACKS"], stack, "bin")
    environment = os.environ | dict.fromkeys(OFFLINE, "1") | variables
    environment |= {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(farstep.__file__).parents[1]),
        "HF_HOME": str(folder / "cache"),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # uv has not compiled the packages.
    stock = Training(folder / "stock", [programs / command], settings, environment)
    stock.run()

    config = DEEPSPEED | ({"zero_optimization": zero} if zero else {})
    (folder / "ds.json").write_text(json.dumps(config))
    server = start_server()
    words = [programs / "python", "-m", "farstep.run", "--servers", server.address, "--job", case]
    ours = Training(
        folder / "ours", [*words, command], settings | {"deepspeed": "../ds.json"}, environment
    )
    output = ours.run(kill_when=lambda: ours.has_saved(SAVE_EVERY))
    assert "farstep run: took over" in output
    assert "Farstep does not need these keys of DeepSpeed's" in output
    assert not ours.state_file(STEPS).exists()
    first = ours.state_file(SAVE_EVERY).stat().st_mtime_ns
    ours.run()
    assert ours.state_file(SAVE_EVERY).stat().st_mtime_ns == first, "it started afresh"

    assert [(job["name"], job["step"]) for job in server.jobs()] == [(case, STEPS)]
    assert len(stock.logged("loss")) == STEPS
    for key in ("loss", "grad_norm", "learning_rate"):
        assert ours.logged(key) == pytest.approx(stock.logged(key), rel=2e-3), key
    torch.testing.assert_close(ours.weights(), stock.weights(), rtol=0, atol=1e-3)
