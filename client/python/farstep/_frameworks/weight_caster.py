"""Gives a model 16-bit weights on its device, and the masters the values that it had before."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _native
from .._compat import fsdp
from .._compat.autograd import in_backward
from .._compat.distributed import broadcast_in_buckets
from .._compat.modules import convert_tensors
from .._job.session import Session
from .._loading.pretrained import Pretrained, PretrainedLoader
from .._tensors.managed_param import DTYPES, ManagedParam
from .._tensors.shards import held_part, is_dtensor
from .cast import Cast, is_rounded
from .earlier_runs import unrounded

_WINDOW = 16 << 20  # Bytes on their way to the servers.


class WeightCaster:
    """Until `fill`, the weights that it has cast or moved have no values.

    They are filled one by one, each as its original is let go, so the host never holds both.
    """

    def __init__(self, model: nn.Module, masters: dict[int, Tensor]) -> None:
        """`masters` are an earlier training's, and are let go like the originals."""
        self._model, self._masters = model, masters
        self._rounded = {id(param) for param in model.parameters() if is_rounded(param)}
        self._values: dict[int, Tensor] = {}  # By the id() of the parameter.

    @contextmanager
    def set_aside(self, cast: Cast, device: torch.device | None) -> Iterator[None]:
        """After an exception, what has not been filled is as it was."""
        params = {id(param): param for param in self._model.parameters()}
        dtypes = cast.plan(self._model)
        for_buffers = cast.dtype if cast.kind == "everything" else None
        device = device and torch.empty(0, device=device).device

        def convert(tensor: Tensor) -> Tensor:
            place = tensor.device if tensor.is_meta or is_dtensor(tensor) else device
            if id(tensor) not in params:
                return tensor.to(place, for_buffers if tensor.dtype in DTYPES else None)
            if not _is_plain(tensor) and not is_dtensor(tensor):
                return tensor.to(place)
            wanted = dtypes.get(id(tensor), tensor.dtype), place or tensor.device
            if wanted == (tensor.dtype, tensor.device):
                return tensor
            self._values[id(tensor)] = held_part(tensor).detach()
            return torch.empty_like(tensor, dtype=wanted[0], device=wanted[1])

        try:
            convert_tensors(self._model, convert)
            fsdp.refresh_dtypes(self._model)
            yield
        except BaseException:
            for key, value in self._values.items():
                if is_dtensor(params[key]):
                    held_part(params[key]).detach().copy_(value)
                else:
                    params[key].data = value
            raise
        finally:
            self._values.clear()
            self._masters.clear()

    def fill(self, session: Session | None, tensors: list[ManagedParam]) -> None:
        """Collective. As with DDP, all replicas start from the first one's weights.

        Without a session, the originals are kept for `fill_masters`.
        """
        with torch.no_grad():
            for param in self._model.parameters():
                weight = held_part(param).detach()
                value = self._values.get(id(param), weight)
                if id(param) in self._rounded:
                    value = unrounded(value, self._masters.pop(id(param), None))
                if _is_plain(param) and has_replicas() and not param.is_meta:
                    value = value.to(param.device).contiguous()
                    dist.broadcast(value, 0)
                if value is not weight:
                    weight.copy_(value)
                tensor = session.registry.find(param) if session else None
                if session and tensor and value.dtype is not weight.dtype:
                    _write_masters(session, tensor, value)
                if self._values.pop(id(param), None) is not None and session is None:
                    self._values[id(param)] = value
            broadcast(self._model.buffers())
        if session:
            session.handle.drain()

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._values.pop(key, None)

    def fill_masters(self, session: Session, tensors: list[ManagedParam]) -> None:
        for tensor in tensors:
            value = self._values.get(id(tensor.param))
            if value is not None and value.dtype is not tensor.dtype:
                _write_masters(session, tensor, value)
        session.handle.drain()


class WithFiles:
    """The MasterInitializer of a model that files fill, but for tensors such as new adapters."""

    def __init__(self, caster: WeightCaster, files: Pretrained) -> None:
        caster.fill(None, [])
        self._caster, self._loader = caster, PretrainedLoader(files)
        caster.forget(self._loader.parameters())

    def fill(self, session: Session, tensors: list[ManagedParam]) -> None:
        self._loader.fill(session, tensors)
        self._caster.fill_masters(session, tensors)


def _is_plain(param: Tensor) -> bool:
    """Not sharded, and not of a quantizing library's class."""
    return type(param) is nn.Parameter


def _write_masters(session: Session, tensor: ManagedParam, values: Tensor) -> None:
    if tensor.pushes and not session.inherits(tensor.name):
        write = partial(session.handle.job.write, _native.State.MASTER)
        session.handle.send(write, [(span, values) for span in tensor.own], torch.float32)
        session.handle.drain(_WINDOW)


def has_replicas() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def broadcast(tensors: Iterable[Tensor]) -> None:
    # Through .data, since a graph may still need them.
    values = [t.data for t in tensors if not is_dtensor(t) and not t.is_meta]
    if values and has_replicas() and dist.group.WORLD:
        broadcast_in_buckets(dist.group.WORLD, values, _WINDOW)


class BufferSync:
    """A forward pre-hook that does for buffers what DDP does, with no reducer and no buckets."""

    def __init__(self) -> None:
        self._due = False

    def __call__(self, model: nn.Module) -> None:
        if self._due and not in_backward():
            broadcast(model.buffers())
        self._due = torch.is_grad_enabled()
