"""What the release stored opens whole. stored.py made the files."""

import pickle

import pytest
import stored
import torch
from accelerate.state import AcceleratorState, GradientState
from stored import STORED, batch, make_model, make_optimizer, train

import farstep
from servers import run_command
from tensors import assert_identical, snapshot


@pytest.fixture(scope="module")
def expected():
    return torch.load(STORED / "expected.pt")


def test_pickled_values_and_exceptions_come_back_as_the_public_classes():
    values, today = pickle.loads((STORED / "values.pickle").read_bytes()), stored.public_values()
    assert len(values) == 16
    for name, value in values.items():
        assert type(value) is getattr(farstep, name)
        assert repr(value) == repr(today[name])


@pytest.mark.parametrize(
    ("name", "hook"),
    [("overlapped", b"farstep._gates\nHook"), ("streamed", b"farstep._streaming.copies\n_Copier")],
)
def test_a_pickled_model_has_its_weights_and_trains_again(name, hook, expected):
    file = STORED / f"{name}.pt"
    assert hook in file.read_bytes()
    model, plain = torch.load(file, weights_only=False), make_model()
    torch.testing.assert_close(model.state_dict(), expected[name], rtol=0, atol=0)
    plain.load_state_dict(expected[name])
    assert torch.equal(model(batch()), plain(batch()))

    with make_optimizer(model) as optimizer, make_optimizer(plain) as reference:
        farstep.overlap(model, optimizer)
        train(model, optimizer, 2)
        train(plain, reference, 2)
        assert_identical(snapshot(optimizer), snapshot(reference))


@pytest.mark.parametrize("source", ["state_dict.pt", "checkpoint"])
def test_an_optimizer_takes_back_its_state_and_options(source, servers, expected):
    model = make_model()
    with make_optimizer(model, servers=servers) as optimizer:
        if source == "checkpoint":
            optimizer.load(STORED / source)
            assert optimizer.user_state == stored.USER_STATE
        else:
            optimizer.load_state_dict(torch.load(STORED / source))
        assert_identical(snapshot(optimizer), expected["optimizer"])
        (group,) = optimizer.param_groups
        assert (group["lr"], group["betas"]) == (0.05, (0.8, 0.9))
        assert optimizer.loss_scale == 8
        train(model, optimizer, 1)
        assert optimizer.last_step.step == 4


def test_the_command_verifies_the_checkpoint():
    result = run_command("checkpoint", "verify", STORED / "checkpoint")
    assert result.returncode == 0, result.stderr


def test_an_engine_resumes(expected):
    engine = stored.make_engine()
    with engine.optimizer:
        _, client_state = engine.load_checkpoint(STORED / "engine")
        assert (engine.global_steps, client_state["epoch"]) == (3, 7)
        assert engine.get_lr() == expected["engine lr"]
        assert_identical(snapshot(engine.optimizer), expected["engine"])


@pytest.fixture
def fresh_accelerate():
    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()


@pytest.mark.usefixtures("fresh_accelerate")
def test_an_accelerator_resumes_at_its_place_in_the_data(expected):
    accelerator, steps = stored.accelerated()
    with accelerator.farstep:
        accelerator.load_state(STORED / "accelerate")
        assert (accelerator.completed_steps, accelerator.epoch) == (7, 1)
        assert_identical(snapshot(accelerator.farstep), expected["accelerate"])
        assert [inputs[0, 0, 0].item() for inputs in steps] == [8, 12, 16]
