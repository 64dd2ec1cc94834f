"""One of Farstep's own optimizers, which a script has given to an integration.

Its job was opened before the model was cast and placed, so the integration opens another.
"""

from collections import defaultdict
from typing import Any

import torch

from .. import _native
from .._compat.interpreter import set_class
from .._errors import UsageError
from .._optim.optimizer import Optimizer
from .._optim.rules import SGD, Adagrad, Adam, AdamW, Lion
from .._settings import parse_replicas, parse_spares
from .recipe import Planned, Recipe

# By the field of Settings.
_ARGUMENTS = {"checkpoints": "checkpoint", "deltas": "delta"}
# Its first job may need these, and the integration's may have them too.
_FOR_BOTH = ("servers", "credentials", "spill")


def give_up_job(optimizer: Optimizer, options: dict[str, Any]) -> None:
    """Collective. Leaves a `Planned` with the same rule, moments and average."""
    kind, session = type(optimizer), optimizer._session
    if kind not in (Adam, AdamW, SGD, Adagrad, Lion):
        raise UsageError(
            f"this integration sets Farstep's optimizer up anew, which it cannot do for the "
            f"subclass {kind.__name__}; give it one of Farstep's own classes"
        )
    if optimizer._closed or optimizer._stepped or optimizer._loaded or (session and session.begun):
        raise UsageError(
            f"this farstep.{kind.__name__} has been used already, but the integration sets it up "
            "anew, once the model is cast and placed; give it a new one"
        )
    if name := next((n for n in _given(optimizer) if n not in _FOR_BOTH or n not in options), None):
        place = "the framework, which then has the servers clip" if name == "max_grad_norm" else ""
        raise UsageError(
            f"this integration opens the job itself, and takes only moments= and average= from a "
            f"farstep.{kind.__name__}; give {name}= to {place or 'the integration'}"
        )
    recipe = Recipe(kind, optimizer._chooser._moments.name.lower(), optimizer.average)
    for name, default in (("moments", "fp32"), ("average", None)):
        own, chosen = getattr(recipe, name), recipe.options(options)[name]
        if own not in (default, chosen):
            raise UsageError(
                f"the optimizer has {name}={own!r}, but the integration has {name}={chosen!r}; "
                "leave one of them out"
            )
    optimizer.close()
    set_class(optimizer, Planned)
    vars(optimizer).update(recipe=recipe, state=defaultdict(dict), _session=None)


def _given(optimizer: Optimizer) -> list[str]:
    """The arguments for its job that are not at their defaults."""
    # On the meta device it opens no job.
    usual = vars(Adam([torch.empty(0, device="meta")], replicas=1)._settings)
    # The environment may ask for replicas, and leave the servers to the script.
    replicas = parse_replicas(None)
    usual = usual | {"replicas": replicas, "spares": parse_spares(None, replicas)}
    fields = vars(optimizer._settings).items()
    names = [_ARGUMENTS.get(n, n) for n, value in fields if _plain(value) != _plain(usual[n])]
    others = {"max_grad_norm": optimizer.max_grad_norm, "init_from": optimizer._loader}
    return names + [name for name, value in others.items() if value is not None]


def _plain(value: Any) -> Any:
    """The client's own structures do not compare."""
    if not isinstance(value, _native.Checkpoints | _native.Credentials):
        return value
    return [getattr(value, name) for name in dir(value) if not name.startswith("_")]
