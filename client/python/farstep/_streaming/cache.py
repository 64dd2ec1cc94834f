"""Moves layers between the servers and the arena. All of it needs the handle's guard."""

from collections.abc import Container, Iterable, Iterator

from torch import Tensor

from .._compat.tensors import version_of
from .._job.job_handle import Fetch, Piece
from .._job.session import Session
from .._tensors.managed_param import ManagedParam, Span, fingerprint
from .arena import Arena
from .frozen_weight_store import FrozenWeightStore
from .layers import Layer, LayerSegment
from .prefetch_order import PrefetchOrder


class Cache:
    def __init__(
        self,
        session: Session,
        layers: list[Layer],
        arena: Arena,
        frozen_store: FrozenWeightStore,
        prefetch_order: PrefetchOrder,
    ) -> None:
        self._session, self._arena, self._frozen_store = session, arena, frozen_store
        self._aborts = session.handle.aborts
        self._leading = session.ranks.first_replica
        self._layers, self._prefetch_order = layers, prefetch_order
        # By the segment, and the start and stop of a range of it.
        self._targets: dict[tuple[LayerSegment, int, int], list[Piece]] = {}
        self.loading = False  # All replicas are making the same edits, and none is computing.
        self.layer_of = {id(param): layer for layer in layers for param in layer.params}

    def follow(self, prefetch_order: PrefetchOrder) -> None:
        """From now on it says which layers to keep. Comes before any change of places."""
        self._recover()
        if prefetch_order is not self._prefetch_order:
            prefetch_order.start_from(self._arena.places)
            self._prefetch_order = prefetch_order

    def make_room(self, layer: Layer, beyond: float) -> bool:
        """Returns whether the layer now has a place. It displaces only those that more than
        `beyond` other uses precede, and that are needed as late as can be.
        """
        if layer in self._arena.places:
            return True
        room = self._arena.find_room(layer, self._prefetch_order.spare(beyond))
        if room:
            for other in room[1]:
                self.release(other)
            self._arena.place(layer, room[0])
            self._prefetch_order.add(layer)
        return room is not None

    def release(self, layer: Layer) -> None:
        for segment in layer.segments:
            if segment.present:
                self._note_edit(layer, segment)
        for segment in layer.segments:
            self._discard(segment)
        self._arena.release(layer)
        self._prefetch_order.remove(layer)

    def ask(self, layer: Layer, shared: bool) -> None:
        """Starts to fetch what is missing: this rank's share if `shared`, and else all of it."""
        self._recover()
        node = self._session.node if shared else None
        for segment in layer.segments:
            if segment.present or segment.asked == (0, segment.size):
                continue
            start, stop = node.share_of(segment.size) if node else (0, segment.size)
            if segment.asked == (start, stop):
                continue
            if segment.transfers:
                self._finish(segment)
            if segment.edited is not None:
                start, stop = 0, segment.size
                self._arena.bytes_of(layer, segment).copy_(segment.edited)
            elif segment.frozen:
                memory = self._arena.bytes_of(layer, segment)
                fetch = self._frozen_store.read(segment, start, memory[start:stop])
                segment.transfers.append(fetch)
            else:
                segment.transfers.append(self._pull(segment, start, stop))
            segment.asked = start, stop

    def fetch_ahead(self, shared: bool) -> None:
        """Asks for the coming layers, for as long as they displace only later ones."""
        while (coming := self._prefetch_order.unfetched()) and self.make_room(*coming):
            self.ask(coming[0], shared)
            self._prefetch_order.note_fetch()

    def complete(self, layer: Layer, gathered: Container[LayerSegment] = ()) -> None:
        """Waits for what has been asked for. The node's ranks exchange the `gathered` segments."""
        for segment in layer.segments:
            if segment.transfers:
                self._finish(segment)
            if segment in gathered and self._session.node:
                self._session.node.gather_shares(self._arena.bytes_of(layer, segment))
            if not segment.present:
                segment.present, segment.versions = True, _versions(segment)

    def lacks(self, segment: LayerSegment) -> bool:
        """Whether it needs the other ranks' shares."""
        return not segment.present and segment.asked != (0, segment.size)

    def expose(self, layer: Layer) -> None:
        """The user's code is about to get the layer's memory, and may change it unseen."""
        for segment in layer.segments:
            if segment.fingerprint is None:
                # The client sends an edit only if it differs from this rank's own last pull.
                if (
                    segment.asked != (0, segment.size)
                    and not segment.frozen
                    and _versions(segment) == segment.versions
                ):
                    segment.present = False
                    self.ask(layer, shared=False)
                    self.complete(layer)
                segment.fingerprint = fingerprint(self._arena.bytes_of(layer, segment))

    def note_edits(self, layers: Iterable[Layer]) -> None:
        """An edit stays this rank's own until the next step, as it would with the whole model.

        On the servers it would reach a slower replica that has yet to make it.
        """
        for layer in layers:
            for segment in layer.segments:
                if segment.present:
                    self._note_edit(layer, segment)

    def edited(self, param: Tensor) -> Tensor | None:
        """A trained parameter's values, if its layer has an edit."""
        layer = self.layer_of[id(param)]
        self.note_edits([layer])
        segment = layer.segments[0]
        if segment.edited is None:
            return None
        offset = next(offset for other, offset in segment.offsets if other is param)
        return segment.edited[offset : offset + param.nbytes].view(param.dtype).view(param.shape)

    def send_edits(self, frozen_only: bool = False) -> None:
        """Those of the first replica."""
        self.note_edits(self._arena.places)
        for segment in (segment for layer in self._layers for segment in layer.segments):
            if self._leading and segment.edited is not None and (segment.frozen or not frozen_only):
                self._send(segment, segment.edited)

    def follow_the_leader(self, loaded: bool) -> None:
        """The first replica's edits are on the servers, and replace this one's: all of them after
        a step, and those of frozen weights once they have been `loaded`.
        """
        for layer in () if self._leading else self._layers:
            for segment in layer.segments:
                if segment.frozen if loaded else segment.edited is not None:
                    segment.edited = None
                    self._discard(segment)

    def outdate(self, tensors: list[ManagedParam]) -> None:
        """Their layers keep their places, so that a pull may be a delta."""
        for layer in dict.fromkeys(self.layer_of[id(tensor.param)] for tensor in tensors):
            layer.content_version += 1
            layer.segments[0].edited = None
            self._discard(layer.segments[0])

    def refresh_views(self) -> None:
        """A view that the user has kept must show the newest weights, and may be written to."""
        for layer in self._arena.places:
            if not layer.ready() and self._arena.aliased(layer):
                self.ask(layer, shared=False)
                self.complete(layer)
                self.expose(layer)

    def _note_edit(self, layer: Layer, segment: LayerSegment) -> None:
        versions = _versions(segment)
        if segment.fingerprint is None and versions == segment.versions:
            return
        memory = self._arena.bytes_of(layer, segment)
        now = None if segment.fingerprint is None else fingerprint(memory)
        if now != segment.fingerprint or versions != segment.versions:
            # Autograd overlooks an edit through .data, too.
            layer.content_version += versions != segment.versions
            # Masters would not get their precision back if the old weights were loaded again.
            if not (self.loading and segment.frozen):
                segment.edited = memory.to("cpu", copy=True)
            elif self._leading:
                self._send(segment, memory)
        segment.versions = versions
        segment.fingerprint = now if self._arena.aliased(layer) else None

    def _send(self, segment: LayerSegment, memory: Tensor) -> None:
        handle = self._session.handle
        if segment.frozen:
            self._frozen_store.write(segment, 0, memory)
        else:
            pieces = (
                (span, memory[offset : offset + param.nbytes].view(param.dtype))
                for span, param, offset in self._spans(segment, 0, segment.size)
            )
            handle.send(handle.job.adopt_edits, pieces)
            handle.drain()
        segment.edited = None

    def _pull(self, segment: LayerSegment, start: int, stop: int) -> Fetch:
        """Into the parameters, which lie in the layer's place."""
        pieces = self._targets.get((segment, start, stop))
        if pieces is None:
            pieces = [(span, param) for span, param, _ in self._spans(segment, start, stop)]
            self._targets[segment, start, stop] = pieces
        session = self._session
        return session.handle.fetch(session.weights.pull(), pieces, owner=self._arena.memory)

    def _spans(
        self, segment: LayerSegment, start: int, stop: int
    ) -> Iterator[tuple[Span, Tensor, int]]:
        """Those within this range of the segment's bytes, each with its parameter and offset."""
        for param, offset in segment.offsets:
            first, last = max(start, offset), min(stop, offset + param.nbytes)
            if first < last and (tensor := self._session.registry.find(param)):
                ends = ((end - offset) // param.itemsize for end in (first, last))
                yield Span.of(tensor, *ends), param, offset

    def _finish(self, segment: LayerSegment) -> None:
        asked, segment.asked = segment.asked, None  # Until all has come.
        while segment.transfers:
            self._session.handle.finish(segment.transfers.pop())
        segment.asked = asked

    def _discard(self, segment: LayerSegment) -> None:
        segment.present, segment.fingerprint = False, None
        if segment.transfers:
            self._finish(segment)
        segment.asked = None

    def _recover(self) -> None:
        """An abort has cancelled whatever was on its way, and may have cut a change short."""
        if self._aborts != self._session.handle.aborts:
            self._arena.recover()
            self._prefetch_order.start_from(self._arena.places)
            for segment in (segment for layer in self._arena.places for segment in layer.segments):
                if not segment.present:
                    self._discard(segment)
            self._aborts = self._session.handle.aborts


def _versions(segment: LayerSegment) -> int:
    total = 0
    for param, _ in segment.offsets:
        total += version_of(param)
    return total
