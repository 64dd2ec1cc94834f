"""Takes a model's weights out of it, and gets them to the servers from memory or from files."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat.compiler import is_compiled
from .._compat.features import require
from .._compat.interpreter import set_class
from .._compat.modules import convert_tensors
from .._errors import UsageError
from .._job.session import Session
from .._loading.meta import replace_data
from .._loading.pretrained import Pretrained, PretrainedLoader, boxes_of, load_pieces, write_masters
from .._loading.sources import Source
from .._tensors.managed_param import ManagedParam, Span
from .._tensors.streamed_param import Streamed, nothing_like
from .frozen_weight_store import FrozenWeightStore
from .layers import LayerSegment


def check_streamable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if is_compiled(module) or isinstance(module, DistributedDataParallel):
            raise UsageError(
                f"module {name or 'model'!r} is compiled, scripted or wrapped in DDP, which takes "
                "all of its weights at once; stream the plain model, which Farstep keeps in step"
            )
    owners: dict[int, str] = {}
    for name, param in model.named_parameters():
        if isinstance(param, Streamed):
            raise UsageError(
                "the model is streamed already, by another optimizer; load its state_dict() into a "
                "new model, or go on with that optimizer"
            )
        if type(param) is not nn.Parameter or param.layout is not torch.strided:
            raise UsageError(
                f"tensor {name!r} is a {type(param).__name__}; only dense, plain parameters can be "
                "streamed, in place of FSDP2"
            )
        if param.data_ptr() and (other := owners.setdefault(param.data_ptr(), name)) != name:
            raise UsageError(
                f"tensors {other!r} and {name!r} share memory, which streaming would part; make "
                "them one Parameter"
            )


class WeightOffloader:
    """The MasterInitializer of a streamed model's job."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        require("stream_weights()")
        require("overlap()")
        check_streamable(model)
        self.model, self.device = model, torch.empty(0, device=device).device
        self.kind: type[Streamed] = type("Parameter", (Streamed,), {"__slots__": ()})
        self._values: dict[int, Tensor] = {}  # By the id() of the parameter.
        self._sources: dict[int, Source] = {}
        self._loader: PretrainedLoader | None = None

    @contextmanager
    def emptied(self, dtypes: dict[int, torch.dtype], files: Pretrained | None) -> Iterator[None]:
        """`dtypes` is for parameters that are to be cast. An exception puts the weights back."""
        params = list(self.model.parameters())
        if files:
            self._loader = PretrainedLoader(replace(files, device=self.device), streamed=True)
        filled = self._loader.parameters() if self._loader else {}
        for name, param in self.model.named_parameters():
            if param.is_meta and id(param) not in filled:
                raise UsageError(f"tensor {name!r} is on the meta device; pass init_from= here")
        self._sources, before = filled, {id(param): param.detach() for param in params}
        self._values = {key: value for key, value in before.items() if key not in filled}
        for param in params:
            _assign(param, nothing_like(param, dtypes.get(id(param), param.dtype), self.device))
            set_class(param, self.kind)
        convert_tensors(self.model, lambda t: t if isinstance(t, Streamed) else t.to(self.device))
        try:
            yield
        except BaseException:
            for param in params:
                set_class(param, nn.Parameter)
                _assign(param, before[id(param)])
            raise
        finally:
            self._values.clear()

    def fill(self, session: Session, tensors: list[ManagedParam]) -> None:
        """Collective. Of weights in memory, the first replica's count."""

        def pieces() -> Iterator[int]:
            for tensor in (t for t in tensors if t.streamed and not session.inherits(t.name)):
                if source := self._sources.get(id(tensor.param)):
                    yield from write_masters(session, tensor, source, tensor.own)
                elif session.ranks.first_replica:
                    whole = [Span.of(tensor, 0, tensor.size)]
                    yield from write_masters(session, tensor, self._source(tensor.param), whole)
            session.handle.drain()

        if self._loader:
            self._loader.fill_buffers()
        owned = (span.size for tensor in tensors for span in tensor.own)
        load_pieces(session, pieces(), sum(owned) if self._loader else 0)

    def store_frozen(
        self, session: Session, frozen_store: FrozenWeightStore, segments: list[LayerSegment]
    ) -> None:
        """Collective."""

        def pieces() -> Iterator[int]:
            for segment in segments if session.ranks.first_replica else ():
                for param, start in segment.offsets:
                    offset = start
                    source, spare = self._source(param), torch.empty(0, dtype=torch.uint8)
                    for box in boxes_of(source.shape, 0, math.prod(source.shape)):
                        values = source.read(box).to("cpu", param.dtype).contiguous()
                        # The store takes whole words, so odd bytes wait for the next box.
                        data = torch.cat([spare, values.view(-1).view(torch.uint8)])
                        data, spare = data.split([len(data) // 4 * 4, len(data) % 4])
                        frozen_store.write(segment, offset, data)
                        offset += len(data)
                        yield values.numel()
                    if len(spare):
                        frozen_store.write(
                            segment, offset, nn.functional.pad(spare, (0, 4 - len(spare)))
                        )

        load_pieces(session, pieces(), 0)

    def _source(self, param: Tensor) -> Source:
        if id(param) in self._sources:
            return self._sources[id(param)]
        value = self._values[id(param)]
        return Source("", "", tuple(value.shape), lambda box: value[box].cpu())


def _assign(param: Tensor, value: Tensor) -> None:
    if param.is_meta == value.is_meta:
        param.data = value
    else:
        replace_data(param, value)
