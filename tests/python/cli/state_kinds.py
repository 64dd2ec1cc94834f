"""Kinds of state that between them have every rule and format, and how to ask for each."""

from typing import NamedTuple

import farstep

_OPTIMIZERS = {
    "adam": ("AdamW", {}),
    "amsgrad": ("AdamW", {"amsgrad": True}),
    "sgd": ("SGD", {}),
    "momentum_sgd": ("SGD", {"momentum": 0.9}),
    "lion": ("Lion", {}),
    "adagrad": ("Adagrad", {}),
}


class Kind(NamedTuple):
    rule: str
    moments: str = "fp32"
    average: bool = False

    def __str__(self):
        """As the command writes it."""
        moments = [f"{self.moments} moments"] * (self.moments != "fp32")
        return ", ".join([self.rule, *moments, *["average"] * self.average])

    @property
    def options(self):
        """For the `adamw` fixture."""
        name, own = _OPTIMIZERS[self.rule]
        average = 0.75 if self.average else None
        return {"kind": getattr(farstep, name), "moments": self.moments, "average": average, **own}

    @property
    def plan_flags(self):
        average = ["--average"] * self.average
        return [f"--optimizer={self.rule}", f"--moments={self.moments}", *average]


KINDS = [
    Kind("adam", "bf16"),
    Kind("adam", "int8", average=True),
    Kind("amsgrad", average=True),
    Kind("amsgrad", "bf16"),
    Kind("sgd", average=True),
    Kind("momentum_sgd", "int8"),
    Kind("lion"),
    Kind("adagrad", "bf16", average=True),
]
