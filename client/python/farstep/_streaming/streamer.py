"""Follows the model's passes: fetches the layer that is needed, and those that will be next."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.autograd import in_backward
from .._compat.forward_calls import Calls
from .._compat.tensors import ignoring_subclasses, tree_leaves, version_of
from .._errors import UsageError, warn
from .._gates import Hook
from .._job.session import Session
from .._overlap.gradient_pusher import GradientPusher
from .._overlap.weight_wait_hooks import roots_of
from .._tensors.managed_param import ManagedParam
from .._tensors.streamed_param import Streamed, closed
from .arena import Arena
from .cache import Cache
from .copies import copy_into_state_dicts
from .frozen_weight_store import FrozenWeightStore
from .layers import Layer, LayerSegment
from .prefetch_order import PrefetchOrder
from .saved import SavedWeights

_LANE = " layers"
_CONVERSIONS = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.bfloat16, Tensor.half, Tensor.float}
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
# These change running statistics, which may be frozen parameters, and leave their versions.
_NORMS = {nn.functional.batch_norm, nn.functional.instance_norm, torch.batch_norm}
# Arguments of these types are neither streamed parameters nor hold any.
_PLAIN = {Tensor, type(None), bool, int, float, str, torch.dtype, torch.device}
_NOTHING = nullcontext()


class Streamer:
    """It must not refer to the optimizer, whose collection ends the job.

    In training passes the node's ranks come to each layer together, and so may each pull a share
    and gather the rest. Anywhere else a rank may be alone, and pulls all that it needs.
    """

    def __init__(
        self,
        session: Session,
        root: nn.Module,
        kind: type[Streamed],
        layers: list[Layer],
        arena: Arena,
        frozen_store: FrozenWeightStore,
        pusher: GradientPusher | None,
    ) -> None:
        """`pusher` is given if the node's ranks gather."""
        self._session, self._kind, self._layers = session, kind, layers
        self._arena, self._pusher = arena, pusher
        self._saved = SavedWeights(arena, lambda layer: self._need([layer]))
        # By whether the pass trains. That of training spans a whole step.
        self._prefetch_orders = {
            True: PrefetchOrder([*layers, *layers[-2::-1]]),
            False: PrefetchOrder(layers),
        }
        self._cache = Cache(session, layers, arena, frozen_store, self._prefetch_orders[True])
        self._training: bool | None = None  # None outside the model's forward.
        self._latest: Layer | None = None  # Of the current pass.
        self._calls = Calls()
        self._undo = ExitStack()
        params = (param for layer in layers for param in layer.params)
        self._wide = any(p.dtype is torch.float32 and p.dim() > 1 for p in params)

        arena.place_permanent(layers)
        # Those around all layers. PEFT's generate() calls an inner one.
        wholes = [
            module
            for module in root.modules()
            if len({self._cache.layer_of[id(p)] for p in module.parameters()}) == len(layers)
        ]
        inner = wholes if len(layers) > 1 else []
        for module in dict.fromkeys([*roots_of(root), *inner]):
            self._calls.wrap(module, self._around_root, self._undo)
        for layer in layers:
            for module in layer.modules:
                self._calls.wrap(module, partial(self._around_layer, layer), self._undo)
        copy_into_state_dicts(root, self._undo)
        for module in wholes:
            before, after = Hook(self._begin_loading), Hook(self._end_loading)
            self._undo.enter_context(module.register_load_state_dict_pre_hook(before))
            self._undo.enter_context(module.register_load_state_dict_post_hook(after))
        if pusher:
            pusher.paced = True
        kind.use, kind.loading = self._use, self._loading

    # What the session asks, under the handle's guard

    def keep_edits(self) -> None:
        self._cache.send_edits()

    def edited(self, tensor: ManagedParam) -> Tensor | None:
        return self._cache.edited(tensor.param)

    def outdate(self, tensors: list[ManagedParam]) -> None:
        self._cache.outdate(tensors)
        self._prefetch_orders[True].forget_fetches()

    def stepped(self) -> None:
        self._latest = None
        self._cache.follow(self._prefetch_orders[True])
        self._cache.follow_the_leader(loaded=False)
        self._cache.refresh_views()
        self._prefetch_orders[True].restart()
        self._cache.fetch_ahead(shared=self._pusher is not None)

    def refresh_views(self) -> None:
        self._cache.refresh_views()

    def close(self) -> None:
        self._kind.use = self._kind.loading = closed
        self._undo.close()
        self._calls.end_all()
        with ignoring_subclasses():
            self._arena.close()

    # The model's passes

    def _around_root(self, root: nn.Module) -> Iterator[None]:
        with self._saved.hooks() or _NOTHING:
            if in_backward() or self._training is not None:
                yield
                return
            try:
                self._training = root.training and torch.is_grad_enabled()
                self._begin_pass(self._training)
                yield
            finally:
                self._training = None

    def _around_layer(self, layer: Layer, _: nn.Module) -> Iterator[None]:
        with self._saved.hooks() or _NOTHING:
            self._need([layer])
            was_running = layer.running
            try:
                layer.running = True
                yield
            finally:
                layer.running = was_running

    def _begin_pass(self, training: bool) -> None:
        self._latest = None
        if training and torch.is_autocast_enabled(self._arena.device.type) and self._wide:
            self._wide = False
            warn(
                "autocast keeps 16-bit copies of float32 weights for backward, beyond "
                "device_memory; cast the model to 16 bits before streaming it"
            )
        with self._session.handle.guard():
            self._cache.loading = False  # A load has failed midway.
            self._cache.note_edits(self._arena.places)
            self._cache.follow(self._prefetch_orders[training])
            if not training:
                self._prefetch_orders[False].restart(cyclic=True)
        self._need([layer for layer in self._layers if layer.permanent])

    def _use(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls.end_interrupted()
        if func == _SET_DATA:
            return self._assign(*args)
        if func in _CONVERSIONS and isinstance(args[0], self._kind):
            probe = args[0].new_empty([0] * args[0].dim())
            if func(probe, *args[1:], **kwargs) is probe:  # As in model.to() its own device.
                return args[0]
        params = self._params_among((*args, *kwargs.values()))
        layer_of = self._cache.layer_of
        layers = list({layer_of[id(param)]: None for param in params})
        self._need(layers)
        in_pass = self._training is not None or in_backward()
        statistics = func in _NORMS and not all(param.requires_grad for param in params)
        if not in_pass or func == _GET_DATA or statistics:
            with self._session.handle.guard():
                for layer in layers:
                    self._cache.expose(layer)
        versions = [*map(version_of, params)]
        if hooks := self._saved.hooks():
            with hooks:
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if in_pass and versions != [*map(version_of, params)]:
            with self._session.handle.guard():  # Before backward is promised the layer as it is.
                self._cache.note_edits(layers)
        return result

    def _params_among(self, values: Iterable[Any]) -> list[Tensor]:
        params = []
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                continue
            if issubclass(kind, self._kind):
                params.append(value)
            elif kind is tuple or kind is list:
                params += self._params_among(value)
            else:
                params += [leaf for leaf in tree_leaves(value) if isinstance(leaf, self._kind)]
        return params

    def _assign(self, param: Tensor, value: Tensor) -> None:
        if (value.dtype, value.device, value.shape) != (param.dtype, param.device, param.shape):
            raise UsageError("a streamed model cannot be cast, moved or resized; do that first")
        if value is param or value.is_set_to(param):
            return
        layer = self._cache.layer_of[id(param)]
        if layer in self._arena.places and self._arena.aliased(layer):
            raise UsageError(
                f"assigning to .data copies into streamed layer {layer.name!r}, and would change "
                "the views of it that are alive; keep p.data.clone() in place of p.data"
            )
        with torch.no_grad():
            self._use(Tensor.copy_, (param, value), {})

    # Loading weights, of which the frozen go straight to the servers

    @contextmanager
    def _loading(self) -> Iterator[None]:
        self._begin_loading()
        yield
        self._end_loading()

    def _begin_loading(self, _: nn.Module | None = None) -> None:
        with self._session.handle.guard():
            self._cache.note_edits(self._arena.places)
            self._meet_replicas()
            self._cache.loading = True

    def _end_loading(self, _: nn.Module | None = None) -> None:
        with self._session.handle.guard():
            self._cache.send_edits(frozen_only=True)
            self._cache.loading = False
            self._meet_replicas()
            self._cache.follow_the_leader(loaded=True)
            self._cache.refresh_views()

    def _meet_replicas(self) -> None:
        self._session.stage.barrier("load the model's weights")

    # Fetching

    def _need(self, layers: list[Layer]) -> None:
        training = in_backward() or self._training
        if (training is None or layers == [self._latest]) and all(map(Layer.ready, layers)):
            return
        self._session.handle.guarded(self._fetch, layers)

    def _fetch(self, layers: list[Layer]) -> None:
        training = in_backward() or self._training
        cache, prefetch_order = self._cache, self._prefetch_orders[bool(training)]
        cache.follow(prefetch_order)
        try:
            self._arena.wanted = layers
            if not all(map(self._arena.places.__contains__, layers)):
                self._place(layers)
            for layer in layers:
                news = training is not None and layer is not self._latest
                if news:
                    self._latest = layer
                    prefetch_order.note(layer)
                together = bool(news and training and self._pusher)
                cache.ask(layer, shared=together)
                if news:
                    cache.fetch_ahead(shared=together)
                start = time.perf_counter()
                cache.complete(layer, self._meet(layer) if together else ())
                self._session.handle.timeline.waited("wait for weights", start, layer=layer.name)
        finally:
            self._arena.wanted = ()

    def _place(self, layers: list[Layer]) -> None:
        arena, cache = self._arena, self._cache
        if all(cache.make_room(layer, -1) for layer in layers):
            return
        # They may fit side by side, if not where the first has landed.
        for other in list(arena.places):
            if not (other.permanent or other.running or arena.aliased(other)):
                cache.release(other)
        if not all(cache.make_room(layer, -1) for layer in layers):
            raise arena.shortage(layers)

    def _meet(self, layer: Layer) -> list[LayerSegment]:
        """Returns the segments that any rank lacks. Gradients are reduced at these meetings too, so
        that no rank waits in a reduction for one that waits in a gather.
        """
        node, pusher = self._session.node, self._pusher
        assert node
        assert pusher
        lacking = [int(self._cache.lacks(segment)) for segment in layer.segments]
        notes = [layer.index + 1, -layer.index - 1, -pusher.buckets_due(), *lacking, 0][:5]
        highest, lowest, due, *lacking = node.most(notes, _LANE)
        if highest != -lowest:
            names = [self._layers[number - 1].name for number in (-lowest, highest)]
            raise UsageError(
                f"one rank of this node needs layer {names[0]!r} while another needs {names[1]!r}; "
                "where their paths through the model differ, stream with gather=False"
            )
        pusher.reduce_buckets(-due)
        return [segment for segment, flag in zip(layer.segments, lacking, strict=False) if flag]
