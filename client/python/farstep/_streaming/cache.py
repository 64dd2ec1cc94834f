"""Moves layers between the servers and the arena. All of it needs the channel's guard."""

from collections.abc import Container, Iterable, Iterator
from functools import partial

from torch import Tensor

from .._channel import Fetch, Piece
from .._session import Session
from .._tracked import Span, Tracked, fingerprint
from .arena import Arena
from .forecast import Forecast
from .layers import Half, Layer
from .vault import Vault


class Cache:
    def __init__(
        self,
        session: Session,
        layers: list[Layer],
        arena: Arena,
        vault: Vault,
        forecast: Forecast,
    ) -> None:
        self._session, self._arena, self._vault = session, arena, vault
        self._aborts = session.channel.aborts
        self._leading = session.ranks.first_replica
        self._layers, self._forecast = layers, forecast
        # By the half, and the start and stop of a range of it.
        self._targets: dict[tuple[Half, int, int], list[Piece]] = {}
        self.loading = False  # All replicas are making the same edits, and none is computing.
        self.layer_of = {id(param): layer for layer in layers for param in layer.params}

    def follow(self, forecast: Forecast) -> None:
        """From now on it says which layers to keep. Comes before any change of places."""
        self._recover()
        if forecast is not self._forecast:
            forecast.start_from(self._arena.places)
            self._forecast = forecast

    def make_room(self, layer: Layer, beyond: int) -> bool:
        """Returns whether the layer now has a place. It displaces only those that more than
        `beyond` other uses precede, and that are needed as late as can be.
        """
        if layer in self._arena.places:
            return True
        room = self._arena.find_room(layer, self._forecast.spare(beyond))
        if room:
            for other in room[1]:
                self.release(other)
            self._arena.place(layer, room[0])
            self._forecast.add(layer)
        return room is not None

    def release(self, layer: Layer) -> None:
        for half in layer.halves:
            if half.present:
                self._note_edit(layer, half)
        for half in layer.halves:
            self._discard(half)
        self._arena.release(layer)
        self._forecast.remove(layer)

    def ask(self, layer: Layer, shared: bool) -> None:
        """Starts to fetch what is missing: this rank's share if `shared`, and else all of it."""
        self._recover()
        node = self._session.node if shared else None
        for half in layer.halves:
            if half.present or half.asked == (0, half.size):
                continue
            start, stop = node.share_of(half.size) if node else (0, half.size)
            if half.asked == (start, stop):
                continue
            if half.transfers:
                self._finish(half)
            if half.edited is not None:
                start, stop = 0, half.size
                self._arena.bytes_of(layer, half).copy_(half.edited)
            elif half.frozen:
                memory = self._arena.bytes_of(layer, half)
                half.transfers += self._vault.read(half, start, memory[start:stop])
            else:
                half.transfers.append(self._pull(half, start, stop))
            half.asked = start, stop

    def fetch_ahead(self, shared: bool) -> None:
        """Asks for the coming layers, for as long as they displace only later ones."""
        while (coming := self._forecast.unfetched()) and self.make_room(*coming):
            self.ask(coming[0], shared)
            self._forecast.note_fetch()

    def complete(self, layer: Layer, gathered: Container[Half] = ()) -> None:
        """Waits for what has been asked for. The node's ranks exchange the `gathered` halves."""
        for half in layer.halves:
            if half.transfers:
                self._finish(half)
            if half in gathered and self._session.node:
                self._session.node.gather_shares(self._arena.bytes_of(layer, half))
            if not half.present:
                half.present, half.versions = True, _versions(half)

    def lacks(self, half: Half) -> bool:
        """Whether it needs the other ranks' shares."""
        return not half.present and half.asked != (0, half.size)

    def expose(self, layer: Layer) -> None:
        """The user's code is about to get the layer's memory, and may change it unseen."""
        for half in layer.halves:
            if half.fingerprint is None:
                # The client sends an edit only if it differs from this rank's own last pull.
                if (
                    half.asked != (0, half.size)
                    and not half.frozen
                    and _versions(half) == half.versions
                ):
                    half.present = False
                    self.ask(layer, shared=False)
                    self.complete(layer)
                half.fingerprint = fingerprint(self._arena.bytes_of(layer, half))

    def note_edits(self, layers: Iterable[Layer]) -> None:
        """An edit stays this rank's own until the next step, as it would with the whole model.

        On the servers it would reach a slower replica that has yet to make it.
        """
        for layer in layers:
            for half in layer.halves:
                if half.present:
                    self._note_edit(layer, half)

    def edited(self, param: Tensor) -> Tensor | None:
        """A trained parameter's values, if its layer has an edit."""
        layer = self.layer_of[id(param)]
        self.note_edits([layer])
        half = layer.halves[0]
        if half.edited is None:
            return None
        offset = next(offset for other, offset in half.offsets if other is param)
        return half.edited[offset : offset + param.nbytes].view(param.dtype).view(param.shape)

    def send_edits(self, frozen_only: bool = False) -> None:
        """Those of the first replica."""
        self.note_edits(self._arena.places)
        for half in (half for layer in self._layers for half in layer.halves):
            if self._leading and half.edited is not None and (half.frozen or not frozen_only):
                self._send(half, half.edited)

    def follow_the_leader(self, loaded: bool) -> None:
        """The first replica's edits are on the servers, and replace this one's: all of them after
        a step, and those of frozen weights once they have been `loaded`.
        """
        for layer in () if self._leading else self._layers:
            for half in layer.halves:
                if half.frozen if loaded else half.edited is not None:
                    half.edited = None
                    self._discard(half)

    def outdate(self, tensors: list[Tracked]) -> None:
        """Their layers keep their places, so that a pull may be a delta."""
        for layer in dict.fromkeys(self.layer_of[id(tensor.param)] for tensor in tensors):
            layer.edition += 1
            layer.halves[0].edited = None
            self._discard(layer.halves[0])

    def refresh_views(self) -> None:
        """A view that the user has kept must show the newest weights, and may be written to."""
        for layer in self._arena.places:
            if not layer.ready() and self._arena.aliased(layer):
                self.ask(layer, shared=False)
                self.complete(layer)
                self.expose(layer)

    def _note_edit(self, layer: Layer, half: Half) -> None:
        versions = _versions(half)
        if half.fingerprint is None and versions == half.versions:
            return
        memory = self._arena.bytes_of(layer, half)
        now = None if half.fingerprint is None else fingerprint(memory)
        if now != half.fingerprint or versions != half.versions:
            # Autograd overlooks an edit through .data, too.
            layer.edition += versions != half.versions
            # Masters would not get their precision back if the old weights were loaded again.
            if not (self.loading and half.frozen):
                half.edited = memory.to("cpu", copy=True)
            elif self._leading:
                self._send(half, memory)
        half.versions = versions
        half.fingerprint = now if self._arena.aliased(layer) else None

    def _send(self, half: Half, memory: Tensor) -> None:
        channel = self._session.channel
        if half.frozen:
            self._vault.write(half, 0, memory)
        else:
            pieces = (
                (span, memory[offset : offset + param.nbytes].view(param.dtype))
                for span, param, offset in self._spans(half, 0, half.size)
            )
            channel.send(channel.job.adopt_edits, pieces)
            channel.drain()
        half.edited = None

    def _pull(self, half: Half, start: int, stop: int) -> Fetch:
        """Into the parameters, which lie in the layer's place."""
        pieces = self._targets.get((half, start, stop))
        if pieces is None:
            pieces = [(span, param) for span, param, _ in self._spans(half, start, stop)]
            self._targets[half, start, stop] = pieces
        channel = self._session.channel
        return channel.fetch(partial(channel.job.pull, False), pieces, owner=self._arena.memory)

    def _spans(self, half: Half, start: int, stop: int) -> Iterator[tuple[Span, Tensor, int]]:
        """Those within this range of the half's bytes, each with its parameter and its offset."""
        for param, offset in half.offsets:
            first, last = max(start, offset), min(stop, offset + param.nbytes)
            if first < last and (tensor := self._session.roster.find(param)):
                ends = ((end - offset) // param.itemsize for end in (first, last))
                yield Span.of(tensor, *ends), param, offset

    def _finish(self, half: Half) -> None:
        asked, half.asked = half.asked, None  # Until all has come.
        while half.transfers:
            self._session.channel.finish(half.transfers.pop())
        half.asked = asked

    def _discard(self, half: Half) -> None:
        half.present, half.fingerprint = False, None
        if half.transfers:
            self._finish(half)
        half.asked = None

    def _recover(self) -> None:
        """An abort has cancelled whatever was on its way, and may have cut a change short."""
        if self._aborts != self._session.channel.aborts:
            self._arena.recover()
            self._forecast.start_from(self._arena.places)
            for half in (half for layer in self._arena.places for half in layer.halves):
                if not half.present:
                    self._discard(half)
            self._aborts = self._session.channel.aborts


def _versions(half: Half) -> int:
    total = 0
    for param, _ in half.offsets:
        total += param._version
    return total
