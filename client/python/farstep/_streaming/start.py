"""`stream_weights`, which empties a model and starts its Streamer."""

import torch
import torch.distributed as dist
from torch import nn

from .._compat.interpreter import set_class
from .._compat.tensors import ignoring_subclasses
from .._errors import UsageError
from .._loading.pretrained import FilePath, Pretrained, parse_init_from
from .._optim.optimizer import Optimizer
from .._overlap.overlap import DELAY_REFUSED, Overlap, overlap
from .._settings import parse_size
from .._tensors.param_registry import listed
from .arena import Arena, check_budget, needs
from .frozen_weight_store import FrozenWeightStore
from .layers import find_layers
from .streamer import Streamer
from .weight_offloader import WeightOffloader


class SoftBudget(int):
    """A budget that grows, if it must, to hold two of the largest layer."""


def stream_weights(
    model: nn.Module,
    optimizer: Optimizer,
    device_memory: int | str,
    *,
    init_from: FilePath | Pretrained | None = None,
    device: torch.device | str | None = None,
    gather: bool = True,
) -> None:
    """Holds only the layers in use, and fetches the others ahead of need. Implies `overlap`.

    device_memory: Bytes, or a size such as "20GiB". It is reserved now, for all weights on the
        device.
    init_from: Files that fill a model on the meta device. Give them here, and not to the optimizer.
    device: Where the model computes. By default where it is, or for a model on the meta device the
        current GPU, or else the CPU.
    gather: Whether a node's ranks each pull a share of a layer, and exchange those.

    Notes:

    Call it on every rank. The weights, frozen ones too, are on the servers from then on, so the
    model can be used only for as long as the optimizer is open. With `gather`, a node's ranks must
    use the layers in the same order.

    A layer is an entry of a ModuleList or Sequential if three like it fit in the budget, and
    otherwise a module with no parameters below it. Tied modules are one layer. Parameters that
    belong directly to a module above those always stay. Ranks may take different paths within an
    entry, as through experts, and outside training a rank may evaluate or save alone.

    - Any PyTorch function of a parameter fetches its layer first. Pass another module's parameter
      to an extension as `p.view_as(p)`.
    - A view, such as `p.data`, holds its layer in place while it lives. More of those than fit are
      an error, and so is assigning to `p.data` meanwhile.
    - `model.state_dict()` has copies on the CPU. `farstep checkpoint export` needs none.
    - An edit, such as PEFT's `merge_adapter()`, keeps its layer in host memory until the next step,
      which sends the first rank's to the servers. All ranks should make it, and all must call
      `model.load_state_dict()`.
    - These take memory beyond the budget: autocast's copies of fp32 weights,
      `copy.deepcopy(model)`, and a framework's evaluation before any training.
    - A layer's place is reused once the current CUDA stream is past it. Join any other stream
      before the layer's `forward` returns.

    Frozen weights take their own size on the servers. They are not in checkpoints, so each start or
    resume sends them again, from the model or from `init_from`. A resume reuses the room of those
    with the same name and size. The room of any others stays taken until the job is removed or
    restored from a checkpoint.

    Anything that needs all layers at once is an error, such as `create_graph=True`, or
    `AveragedModel` (use `average=`). PyTorch picks other kernels in two cases: `channels_last`
    weights become contiguous, and `nn.TransformerEncoder` evaluates without its fused path, which
    also zeroes padding.
    """
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        raise UsageError(
            "stream_weights() takes a torch.nn.Module and an optimizer such as farstep.AdamW"
        )
    budget = parse_size("device_memory", device_memory)
    files = parse_init_from(init_from, model.parameters())
    params = list(model.parameters())
    own = {id(param) for _, param, _ in listed(optimizer.param_groups)}
    if not any(id(param) in own for param in params):
        raise UsageError("none of the model's parameters are in the optimizer")
    schedule = optimizer._session and optimizer._session.schedule
    if isinstance(schedule, Overlap) and schedule.delay_after is not None:
        raise UsageError(DELAY_REFUSED)
    if params[0].is_meta:
        device = (
            device or (files and files.device) or ("cuda" if torch.cuda.is_available() else "cpu")
        )
    offloader = WeightOffloader(model, torch.device(device or params[0].device))
    check_budget(budget, *least_budget(model, budget, {}))
    if optimizer._session:
        optimizer._session.refuse_while_averaged("stream_weights()")

    staying = not files and all(param.device == offloader.device for param in params)
    if staying:
        session = optimizer._follow()
        with session.handle.guard():
            session.begin()
            session.synchronize(together=True)
            session.weights.adopt_edits(session.registry.tensors)
            session.handle.drain()
    elif optimizer._session and optimizer._session.begun:
        raise UsageError("after the first step or overlap(), a model is streamed where it is")
    with offloader.emptied({}, files):
        if not staying:
            optimizer._loader = offloader
            optimizer._reopen(())
        start(offloader, model, optimizer, budget, gather)


def least_budget(model: nn.Module, budget: int, dtypes: dict[int, torch.dtype]) -> tuple[int, str]:
    """As `needs`, before anything is loaded or cast."""
    layers = find_layers(model, budget)
    trained = {id(param) for param in model.parameters() if param.requires_grad}
    for layer in layers:
        layer.lay_out(trained, dist.get_world_size() if dist.is_initialized() else 1, dtypes)
    return needs(layers)


def start(
    offloader: WeightOffloader, root: nn.Module, optimizer: Optimizer, budget: int, gather: bool
) -> None:
    """Collective. The job has the trained tensors' masters, and the model is empty."""
    session = optimizer._follow()
    layers = find_layers(offloader.model, budget)
    node = session.node if gather else None
    trained = {id(tensor.param) for tensor in session.registry.tensors}
    for layer in layers:
        layer.lay_out(trained, node.size if node else 1, {})
    frozen = [segment for layer in layers for segment in layer.segments if segment.frozen]
    with session.handle.guard():
        facts = [
            f"gather={gather}",
            *(f"layer {x.name!r} of {len(x.params)} tensors" for x in layers),
        ]
        session.stage.check_equal(
            "stream the weights", facts, "give replicas the same device_memory"
        )
    arena = Arena(layers, budget, offloader.device)
    frozen_store = FrozenWeightStore(session, offloader.model, frozen, offloader.device)
    with session.handle.guard():
        offloader.store_frozen(session, frozen_store, frozen)
    if not session.schedule:
        overlap(root, optimizer)
    assert isinstance(session.schedule, Overlap)
    pusher = session.schedule.pusher if node else None
    with ignoring_subclasses():
        session.weights.streamer = Streamer(
            session, root, offloader.kind, layers, arena, frozen_store, pusher
        )


def close_and_keep(model: nn.Module, optimizer: Optimizer, delete: bool) -> None:
    """Collective. Closes the optimizer of a streamed model, which is then whole and on the CPU."""
    params = list(model.parameters())
    values = [param.detach().to("cpu", copy=True) for param in params]
    session = optimizer._open_session()
    with session.handle.guard():
        session.everyone.barrier("take the weights back")
    optimizer.close(delete)
    for param, value in zip(params, values, strict=True):
        set_class(param, nn.Parameter)
        param.grad, param.data = None, value
