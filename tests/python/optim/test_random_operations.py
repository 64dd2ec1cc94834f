"""Random sequences of operations, checked against torch.optim on fp32 masters."""

import math

import pytest
import torch
from hypothesis import seed as hypothesis_seed
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import farstep
from reference import Reference
from servers import CHUNK
from tensors import DTYPES, parameters_of, randn

LAYOUTS = st.sampled_from(["embedded", "one_server", "three_servers"])
TENSORS = st.lists(
    st.tuples(
        st.sampled_from([(3,), (), (0,), (17, 5), (1000,), (CHUNK + 1,)]),
        st.sampled_from(DTYPES),
        st.booleans(),
    ),
    min_size=1,
    max_size=3,
)
SETTINGS = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([1e-2, 1e-4, 0.0]),
        "betas": st.sampled_from([(0.9, 0.999), (0.5, 0.9)]),
        # With a smaller one, Adam amplifies rounding where decay cancels the gradient.
        "eps": st.sampled_from([1e-2, 0.5]),
        "weight_decay": st.sampled_from([0.0, 0.1]),
        "maximize": st.booleans(),
    }
)
INDEX = st.integers(0, 1 << 20)


def make_group(tensors, options):
    params = []
    for shape, dtype, frozen in tensors:
        params.append(randn(*shape, dtype=dtype).requires_grad_(not frozen))
    return {"params": params, **options}


class Run(RuleBasedStateMachine):
    def __init__(self, layouts):
        super().__init__()
        self.layouts = layouts
        self.opt = None
        self.steps = 0

    def open(self, groups, layout):
        return getattr(farstep, self.kind)(
            groups,
            max_grad_norm=self.reference.max_grad_norm,
            loss_scale=self.loss_scale,
            servers=self.layouts[layout],
        )

    def pick(self, index):
        params = parameters_of(self.opt)
        return params[index % len(params)]

    def draw_gradients(self, index, mask, scale):
        """Gives gradients to the tensors in the mask and to one more, which it returns."""
        chosen = self.pick(index)
        for bit, p in enumerate(parameters_of(self.opt)):
            p.grad = None
            if p is chosen or mask >> bit & 1:
                p.requires_grad_(True)
                p.grad = (torch.randn(p.shape) * scale).to(p.dtype)
        return chosen

    @initialize(
        kind=st.sampled_from(["AdamW", "Adam"]),
        tensors=TENSORS,
        options=SETTINGS,
        layout=LAYOUTS,
        max_grad_norm=st.sampled_from([None, 5.0]),
        loss_scale=st.sampled_from([None, 96.0]),
        seed=INDEX,
    )
    def start(self, kind, tensors, options, layout, max_grad_norm, loss_scale, seed):
        torch.manual_seed(seed)
        self.kind, self.loss_scale = kind, loss_scale
        group = make_group(tensors, options)
        self.reference = Reference([group], getattr(torch.optim, kind), max_grad_norm)
        self.opt = self.open([group], layout)

    @rule(index=INDEX, mask=INDEX, count=st.integers(1, 3))
    def step(self, index, mask, count):
        for _ in range(count):
            self.draw_gradients(index, mask, self.loss_scale or 1.0)
            self.opt.step()
            self.steps += 1
            norm = self.reference.step(self.loss_scale or 1.0)
            assert self.opt.last_step.grad_norm == pytest.approx(norm)
            assert self.opt.last_step.step == self.steps

    @rule(index=INDEX, mask=INDEX, value=st.sampled_from([math.inf, math.nan]))
    def skip(self, index, mask, value):
        p = self.draw_gradients(index, mask, 1.0)
        if p.numel():
            p.grad.view(-1)[index % p.numel()] = value
            with pytest.warns(farstep.FarstepWarning):
                self.opt.step()
            assert self.opt.last_step.skipped

    @rule(index=INDEX, options=SETTINGS)
    def change_settings(self, index, options):
        for optimizer in (self.opt, self.reference.optimizer):
            optimizer.param_groups[index % len(optimizer.param_groups)].update(options)

    @rule(index=INDEX, stride=st.sampled_from([1, 2, CHUNK]))
    def edit(self, index, stride):
        # Edits only add, so no run of them ends where it began, which could not be noticed.
        p = self.pick(index)
        edited = p.data.view(-1)[::stride]
        edited.copy_(edited.abs().ceil() + 1)
        self.reference.masters[p].view(-1)[::stride] = edited.float()

    @precondition(lambda self: len(self.opt.param_groups) < 3)
    @rule(tensors=TENSORS, options=SETTINGS)
    def add_group(self, tensors, options):
        group = make_group(tensors, options)
        self.reference.add_param_group(group)
        self.opt.add_param_group(group)

    @rule(layout=LAYOUTS)
    def move_through_a_state_dict(self, layout):
        saved = self.opt.state_dict()
        groups = [{"params": group["params"]} for group in self.opt.param_groups]
        self.opt.close()
        self.opt = self.open(groups, layout)
        self.opt.load_state_dict(saved)

    # Not an invariant: reading the state adopts edits, which step() must also do by itself.
    @rule()
    def compare(self):
        for p in parameters_of(self.opt):
            p.requires_grad_(True)
        self.reference.assert_matches(self.opt)

    def teardown(self):
        if self.opt is not None:
            with self.opt:
                self.compare()


def test_any_sequence_of_operations_matches_pytorch(layouts, seed):
    run_state_machine_as_test(
        hypothesis_seed(seed)(lambda: Run(layouts)),
        settings=settings(max_examples=100, stateful_step_count=20, deadline=None, database=None),
    )
