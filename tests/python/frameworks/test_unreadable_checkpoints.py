"""A framework's checkpoint that cannot be read may be whole, and so is not passed over."""

import errno
import os
import uuid
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from loops import spawn
from test_life_of_a_run import DATA, Sum, arguments

import farstep
import farstep.transformers
from farstep.accelerate import Accelerator


def failing(method, path, code):
    """Permissions would not stop root, and could not give the other errors."""
    original = getattr(Path, method)

    def replacement(self):
        if self == path:
            raise OSError(code, os.strerror(code))
        return original(self)

    return patch.object(Path, method, replacement)


def resumes_the_trainer(folder, job):
    def train(steps, checkpoint=None, **options):
        args = arguments(folder, max_steps=steps, save_strategy="steps", save_steps=1)
        trainer = farstep.transformers.Trainer(Sum(), args, train_dataset=DATA, **options)
        trainer.train(checkpoint)
        return trainer.model.weight.item()

    trained = train(2)
    for method, name, code in (
        ("read_bytes", "checkpoint-2/farstep/manifest.json", errno.EACCES),
        ("read_bytes", "checkpoint-2/optimizer.pt", errno.EIO),
        ("iterdir", "", errno.ESTALE),
    ):
        for options in ({"checkpoint": True}, {"job": job, "resume": "auto"}):
            refused = pytest.raises(farstep.CheckpointError, match=os.strerror(code))
            with failing(method, folder / name, code), refused:
                train(3, **options)
    with failing("read_bytes", folder / "checkpoint-1/optimizer.pt", errno.EACCES):
        assert train(2, checkpoint=True) == trained


def test_the_trainer_neither_goes_back_nor_starts_afresh(rank_servers, tmp_path):
    spawn(resumes_the_trainer, 1, rank_servers, folder=tmp_path, job=uuid.uuid4().hex)


def resumes_the_accelerator(folder):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True)
    accelerator, model = Accelerator(cpu=True, project_config=project), Sum()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    for _ in range(2):
        accelerator.backward(model(None)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        manifest = accelerator.save_state() / "farstep/manifest.json"
    refused = pytest.raises(farstep.CheckpointError, match="cannot be read: Permission denied")
    with failing("read_bytes", manifest, errno.EACCES), refused:
        accelerator.load_state()
    manifest.unlink()
    accelerator.load_state()
    assert accelerator.completed_steps == 1


def test_the_accelerator_goes_back_only_past_an_unfinished_save(rank_servers, tmp_path):
    spawn(resumes_the_accelerator, 1, rank_servers, folder=tmp_path)
