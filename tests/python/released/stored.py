"""Small models, and the files that a user of the release would have stored with them.

As a script it writes those into tests/data/released/stored. Run it as interface.py is run.
"""

import os
import pickle
import shutil
import sys
from pathlib import Path

import torch
from torch import nn

import farstep

ROOT = Path(__file__).resolve().parents[3]
DATA = ROOT / "tests/data/released"
STORED = DATA / "stored"
USER_STATE = b"epoch 3\n\x00\xff"
DEEPSPEED = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1, "warmup_num_steps": 10}},
}


def make_model():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).bfloat16()


def make_optimizer(model, **options):
    scale = farstep.LossScale(initial=4, window=2)
    return farstep.AdamW(model.named_parameters(), loss_scale=scale, **options)


def make_engine(**options):
    return farstep.from_deepspeed_config(make_model(), DEEPSPEED, **options)


def batch():
    return torch.linspace(-1, 1, 8).view(2, 4).bfloat16()


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.scale(model(batch()).float().square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


def accelerated():
    """An Accelerator, and a generator of the batches that it steps on."""
    from farstep.accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), make_model()
    loader = torch.utils.data.DataLoader(torch.arange(20.0).view(5, 1, 4).bfloat16())
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    def steps():
        for _ in range(accelerator.epoch, 2):
            for inputs in loader:
                accelerator.backward(model(inputs).float().square().mean())
                optimizer.step()
                optimizer.zero_grad()
                yield inputs

    return accelerator, steps()


def public_values():
    exported = (getattr(farstep, name) for name in farstep.__all__)
    kinds = (kind for kind in exported if isinstance(kind, type))
    return {
        "StepReport": farstep.StepReport(3, False, 0.5, 2.0, 10, 20, {"total": 0.25}),
        "Pretrained": farstep.Pretrained("model", device="cpu", keep=["score.*"]),
        "Checkpoints": farstep.Checkpoints("saves", every=5, keep=3),
        "Spill": farstep.Spill("disk", memory="1GiB"),
        "LossScale": farstep.LossScale(8.0, 10, 2, 0.5, 4.0),
        "Credentials": farstep.Credentials(token_file="a", tls_ca="b", tls_cert="c", tls_key="d"),
        **{kind.__name__: kind("why") for kind in kinds if issubclass(kind, Exception)},
    }


def state_of(optimizer):
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [{"weight": p.detach().clone(), **optimizer.read_state(p)} for p in params]


def store():
    """Returns what each file holds, in plain tensors."""
    expected = {}
    Path("values.pickle").write_bytes(pickle.dumps(public_values()))

    for name in ("overlapped", "streamed"):
        model = make_model()
        with make_optimizer(model) as optimizer:
            if name == "overlapped":
                farstep.overlap(model, optimizer)
            else:
                farstep.stream_weights(model, optimizer, "1MiB")
            train(model, optimizer, 2)
            torch.save(model, f"{name}.pt")
            expected[name] = {key: value.clone() for key, value in model.state_dict().items()}

    model = make_model()
    with make_optimizer(model, lr=0.05, betas=(0.8, 0.9)) as optimizer:
        optimizer.user_state = USER_STATE
        train(model, optimizer, 3)
        torch.save(optimizer.state_dict(), "state_dict.pt")
        optimizer.save("checkpoint")
        expected["optimizer"] = state_of(optimizer)

    engine = make_engine()
    with engine.optimizer:
        for _ in range(3):
            engine.backward(engine(batch()).float().square().mean())
            engine.step()
        engine.save_checkpoint("engine", client_state={"epoch": 7})
        expected["engine"], expected["engine lr"] = state_of(engine.optimizer), engine.get_lr()

    accelerator, steps = accelerated()
    with accelerator.farstep:
        for _ in range(7):
            next(steps)
        accelerator.save_state("accelerate")
        expected["accelerate"] = state_of(accelerator.farstep)
    return expected


if __name__ == "__main__":
    assert Path(farstep.__file__).is_relative_to(sys.argv[1])
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir(parents=True)
    os.chdir(STORED)
    torch.manual_seed(0)
    torch.save(store(), "expected.pt")
