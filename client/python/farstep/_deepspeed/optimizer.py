"""A config's optimizer block, with the defaults of the classes that DeepSpeed would choose."""

from typing import Any, NamedTuple

from .reader import Reader, flag, number, numbers, one_of

_KINDS = ("Adam", "AdamW", "Lion", "Adagrad", "SGD")
_PARAMS = "optimizer.params."


class OptimizerBlock(NamedTuple):
    name: str  # Of Farstep's class.
    arguments: dict[str, Any]


def _betas(value: Any) -> tuple[float, float]:
    if len(betas := numbers(value)) != 2 or max(betas) >= 1:
        raise ValueError("two numbers below 1")
    return betas[0], betas[1]


def read_optimizer(reader: Reader) -> OptimizerBlock:
    def take(**defaults: Any) -> dict[str, Any]:
        readers: dict[type, Any] = {bool: flag, tuple: _betas, float: number}
        return {
            name: reader.take(_PARAMS + name, readers[type(default)], default)
            for name, default in defaults.items()
        }

    if not reader.has("optimizer.type"):
        reader.refuse("optimizer.type", "it is missing")
    kind = reader.take("optimizer.type", one_of(*_KINDS), "AdamW")
    decay = 0.0
    if kind == "Lion":  # Its paper's second beta is 0.99.
        arguments = take(betas=(0.9, 0.999))
    elif kind == "Adagrad":
        arguments = take(eps=1e-10, lr_decay=0.0, initial_accumulator_value=0.0, maximize=False)
        reader.pass_over(f"{_PARAMS}amsgrad", "DeepSpeed's Adagrad ignores it too")
    elif kind == "SGD":
        arguments = take(momentum=0.0, dampening=0.0, nesterov=False, maximize=False)
        if arguments["nesterov"] and (arguments["dampening"] or not arguments["momentum"]):
            reader.refuse(f"{_PARAMS}nesterov", "it needs a momentum, and no dampening")
    else:
        # Its "Adam" is AdamW unless told otherwise, and only PyTorch's AdamW decays by default.
        decoupled = reader.take(f"{_PARAMS}adam_w_mode", flag, True) or kind == "AdamW"
        decay = 0.01 * (reader.take(f"{_PARAMS}torch_adam", flag, False) and decoupled)
        arguments = take(betas=(0.9, 0.999), eps=1e-8, amsgrad=False)
        kind, arguments["decoupled_weight_decay"] = "Adam", decoupled
    lr = reader.take(f"{_PARAMS}lr", number, 1e-2 if kind == "Adagrad" else 1e-3, auto=...)
    decay = reader.take(f"{_PARAMS}weight_decay", number, decay, auto=0)
    return OptimizerBlock(kind, {"lr": lr, "weight_decay": decay, **arguments})
