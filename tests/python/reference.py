"""The model of a correct optimizer: torch.optim, run on wider copies of the weights."""

import math
from collections import defaultdict

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

import farstep


class Reference:
    """Reads gradients from the parameters under test, and never writes to them."""

    def __init__(self, params, kind=torch.optim.AdamW, max_grad_norm=None, **options):
        self.masters = {}
        self.max_grad_norm = max_grad_norm
        self._largest_term = defaultdict(float)
        params = list(params)
        groups = params if isinstance(params[0], dict) else [{"params": params}]
        self.optimizer = kind([self._with_masters(group) for group in groups], **options)

    def _with_masters(self, group):
        for p in group["params"]:
            self.masters[p] = p.detach().to(torch.float32, copy=True)
        return {**group, "params": [self.masters[p] for p in group["params"]]}

    def add_param_group(self, group):
        self.optimizer.add_param_group(self._with_masters(group))

    def step(self, loss_scale=1.0):
        """Returns the gradient norm."""
        # clip_grad_norm_ sums in fp32, which is less exact than what is being tested.
        gradients = [p.grad for p in self.masters if p.grad is not None]
        norm = math.sqrt(sum(g.double().square().sum().item() for g in gradients)) / loss_scale
        clip = 1.0 if self.max_grad_norm is None else min(1.0, self.max_grad_norm / (norm + 1e-6))
        for p, master in self.masters.items():
            master.grad = None if p.grad is None else p.grad.float() * (clip / loss_scale)
        self._note_largest_terms()
        self.optimizer.step()
        return norm

    def _note_largest_terms(self):
        for group in self.optimizer.param_groups:
            decay = 0.0 if group["decoupled_weight_decay"] else group["weight_decay"]
            for master in group["params"]:
                if master.grad is not None and master.numel():
                    term = (master.grad.abs() + decay * master.abs()).max().item()
                    self._largest_term[master] = max(self._largest_term[master], term)

    def assert_matches(self, optimizer):
        for index, (p, master) in enumerate(self.masters.items()):
            weight = p.detach().clone()
            actual = optimizer.read_state(p)
            zeros = torch.zeros_like(master)
            fresh = {"step": 0, "exp_avg": zeros, "exp_avg_sq": zeros}
            expected = {**self.optimizer.state.get(master, fresh), "master": master}
            assert actual["step"] == int(expected["step"]), f"step of tensor {index}"
            # Terms cancel, so rounding errors follow the largest term, not the result.
            scale = self._largest_term[master]
            for name, rtol, atol in (
                ("master", 4e-6, 5e-7),
                ("exp_avg", 4e-6, 2e-7 * scale),
                ("exp_avg_sq", 1e-5, 1e-12 * scale**2),
            ):
                torch.testing.assert_close(
                    actual[name],
                    expected[name],
                    rtol=rtol,
                    atol=atol,
                    msg=lambda text, where=f"{name} of tensor {index}": f"{where}: {text}",
                )
            assert torch.equal(weight, actual["master"].to(p.dtype)), f"weight of tensor {index}"


class Lion(torch.optim.Optimizer):
    """Algorithm 2 of "Symbolic Discovery of Optimization Algorithms"."""

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0, maximize=False):
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in (p for p in group["params"] if p.grad is not None):
                gradient = -p.grad if group["maximize"] else p.grad
                moment = self.state[p].get("exp_avg", torch.zeros_like(p))
                direction = (beta1 * moment + (1 - beta1) * gradient).sign()
                p.sub_(group["lr"] * (direction + group["weight_decay"] * p))
                self.state[p]["exp_avg"] = beta2 * moment + (1 - beta2) * gradient


# A class's name and its options, for each rule that the servers have.
RULES = {
    "adam": ("AdamW", {"lr": 0.01, "eps": 1e-3}),
    "amsgrad": ("AdamW", {"lr": 0.01, "eps": 1e-3, "betas": (0.9, 0.5), "amsgrad": True}),
    "sgd": ("SGD", {"lr": 0.01, "weight_decay": 0.1}),
    "momentum": ("SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.3}),
    "lion": ("Lion", {"lr": 0.01, "weight_decay": 0.1}),
    "adagrad": ("Adagrad", {"lr": 0.01, "lr_decay": 0.1, "initial_accumulator_value": 0.3}),
}


def optimizer_of(rule, params, **options):
    name, own = RULES[rule]
    return getattr(farstep, name)(params, **{**own, **options})


def stock_class(name):
    return Lion if name == "Lion" else getattr(torch.optim, name)


def stock_of(rule, params, **options):
    name, own = RULES[rule]
    return stock_class(name)(params, **{**own, **options})


class Exact:
    """The stock twin of one of Farstep's optimizers, in float64, with PyTorch's moving average."""

    def __init__(self, followed):
        self.followed, self.masters, self.averages = followed, {}, {}
        # The others only pick one of PyTorch's implementations.
        kept = followed.defaults.keys() - {"foreach", "fused", "capturable"}
        self._options = lambda group: {key: group[key] for key in kept}
        defaults = self._options(followed.defaults)
        if type(followed) is farstep.AdamW:
            del defaults["decoupled_weight_decay"]
        groups = list(map(self._copy, followed.param_groups))
        self.optimizer = stock_class(type(followed).__name__)(groups, **defaults)

    def _copy(self, group):
        for p in group["params"]:
            self.masters[p] = p.detach().to("cpu", torch.float64, copy=True)
            self.averages[p] = self.masters[p].clone()
        return {"params": [self.masters[p] for p in group["params"]]}

    def step(self, factor=1.0):
        """With the followed optimizer's present groups, options and gradients."""
        for group in self.followed.param_groups[len(self.optimizer.param_groups) :]:
            self.optimizer.add_param_group(self._copy(group))
        for own, group in zip(self.optimizer.param_groups, self.followed.param_groups, strict=True):
            own.update(self._options(group))
            if "betas" in own:
                own["betas"] = tuple(map(float, own["betas"]))
        for p, master in self.masters.items():
            master.grad = None if p.grad is None else p.grad.cpu().double() * factor
        self.optimizer.step()
        stepped = any(p.grad is not None for p in self.masters)
        if self.followed.average is not None and stepped:
            update = get_ema_multi_avg_fn(self.followed.average)
            update([self.averages[p] for p in self.masters], list(self.masters.values()), None)

    def assert_matches(self, tolerance=2e-6):
        for index, (p, master) in enumerate(self.masters.items()):
            actual = self.followed.read_state(p)
            expected = {**self.optimizer.state.get(master, {}), "master": master}
            if self.followed.average is not None:
                expected["average"] = self.averages[p]
            assert actual["step"] == expected.pop("step", actual["step"])
            for key, value in expected.items():
                # Terms cancel, so rounding errors follow the largest, and not each result.
                torch.testing.assert_close(
                    actual[key].double(),
                    value,
                    rtol=tolerance,
                    atol=tolerance * value.abs().max().item(),
                    msg=lambda text, where=f"{key} of tensor {index}": f"{where}: {text}",
                )
            assert torch.equal(p.detach().cpu(), actual["master"].to(p.dtype))


def step_both(exact, steps=1):
    """With random gradients, for all that is trainable."""
    for _ in range(steps):
        for p in (p for group in exact.followed.param_groups for p in group["params"]):
            p.grad = torch.randn_like(p) if p.requires_grad else None
        exact.step()
        exact.followed.step()


def whole_state(optimizer):
    return [optimizer.read_state(p) for group in optimizer.param_groups for p in group["params"]]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
