"""Masters follow whatever the user does to the weights."""

import math

import pytest
import torch
from torch import nn

import farstep
from servers import CHUNK
from tensors import DTYPES, assert_state, fill_gradients, ones, randn, step_with


def load_state_dict(model):
    model.load_state_dict({"0": torch.full_like(model[0], 5.0)})


def write_in_place(model):
    with torch.no_grad():
        model[0].fill_(5.0)


def write_through_data(model):
    model[0].data.fill_(5.0)


def replace_data(model):
    model[0].data = torch.full_like(model[0], 5.0)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "edit", [load_state_dict, write_in_place, write_through_data, replace_data]
)
def test_a_step_starts_from_the_edited_weights(adamw, servers, edit, steps_before):
    model = nn.ParameterList([ones(2 * CHUNK + 1)])
    opt = adamw(model.named_parameters(), servers=servers)
    for _ in range(steps_before):
        step_with(opt, 1.0)
    edit(model)
    step_with(opt, 1.0)
    assert_state(opt, model[0], master=4.9, step=steps_before + 1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_elements_that_were_not_edited_keep_their_fp32_master(adamw, servers, dtype):
    p = ones(3 * CHUNK + 5, dtype=dtype)
    opt = adamw([p], lr=1e-4, servers=servers)
    step_with(opt, 1.0)
    edited = [0, CHUNK - 1, 3 * CHUNK + 4]
    p.data[edited] = 5.0
    step_with(opt, 1.0)
    expected = torch.full(p.shape, 0.9998)
    expected[edited] = 4.9999
    assert_state(opt, p, master=expected, exp_avg=0.19)


def exchange_neighbours(bits):
    bits[[10, 11]] = bits[[11, 10]]


def exchange_blocks(bits):
    bits[:8192] = bits[:8192].roll(4096)


def exchange_chunks(bits):
    bits[:] = bits.roll(CHUNK)


def flip_every_sign(bits):
    bits ^= -0x8000


def flip_two_signs(bits):
    bits[[3, 1027]] ^= -0x8000


def flip_the_last_bit(bits):
    bits[-1] ^= 1


def move_one_unit(bits):
    bits[0] += 1
    bits[64] -= 1


@pytest.mark.parametrize(
    "edit",
    [
        exchange_neighbours,
        exchange_blocks,
        exchange_chunks,
        flip_every_sign,
        flip_two_signs,
        flip_the_last_bit,
        move_one_unit,
    ],
)
def test_an_edit_that_a_weak_checksum_would_miss_is_noticed(adamw, edit):
    p = randn(2 * CHUNK)
    opt = adamw([p], lr=0.0)
    step_with(opt, 1.0)
    before = p.detach().clone()
    edit(p.data.view(torch.int16))
    edited = p.detach().clone()
    assert not torch.equal(edited, before)
    step_with(opt, 1.0)
    assert torch.equal(p, edited)


def test_restoring_the_first_weights_is_an_edit_too(adamw, servers):
    p = ones(5)
    opt = adamw([p], servers=servers)
    for _ in range(3):
        step_with(opt, 1.0)
        assert_state(opt, p, master=0.9)
        p.data.fill_(1.0)


def test_an_edit_of_a_transposed_weight_lands_on_the_same_element(adamw, servers):
    p = nn.Parameter(torch.ones(30, 20, dtype=torch.bfloat16).t())
    opt = adamw([p], servers=servers)
    step_with(opt, 1.0)
    p.data[2, 17] = 5.0
    step_with(opt, 1.0)
    expected = torch.full(p.shape, 0.8)
    expected[2, 17] = 4.9
    assert_state(opt, p, master=expected)


def test_reads_of_the_state_show_an_edit_at_once(adamw, servers):
    p = ones(5)
    opt = adamw([p], servers=servers)
    step_with(opt, 1.0)
    p.data.fill_(5.0)
    assert_state(opt, p, master=5.0, exp_avg=0.1, step=1)
    p.data.fill_(6.0)
    assert opt.state_dict()["state"][0]["master"].tolist() == [6.0] * 5


def test_an_edit_outlasts_a_skipped_step(adamw, servers):
    p = ones(5)
    opt = adamw([p], servers=servers)
    p.data.fill_(5.0)
    with pytest.warns(farstep.FarstepWarning):
        step_with(opt, math.nan)
    assert p.tolist() == [5.0] * 5
    step_with(opt, 1.0)
    assert_state(opt, p, master=4.9)


def test_an_edit_outlasts_steps_that_the_tensor_sits_out(adamw, servers):
    idle, busy = ones(5), ones(5)
    opt = adamw([idle, busy], servers=servers)
    step_with(opt, 1.0)
    idle.data.fill_(5.0)
    opt.zero_grad()
    fill_gradients([busy], 1.0)
    opt.step()
    assert idle.tolist() == [5.0] * 5
    step_with(opt, 1.0)
    assert_state(opt, idle, master=4.9, step=2)
