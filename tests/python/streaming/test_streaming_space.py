"""The search for room in a streamed model's budget, against one that tries every start."""

import random

from farstep._streaming.layers import Layer
from farstep._streaming.space import Space

SIZE = 60


def in_the_way(starts, start, size):
    return {x for x, at in starts.items() if max(at, start) < min(at + x.nbytes, start + size)}


def test_room_displaces_only_the_first_layers_that_can_make_it(seed):
    draw = random.Random(seed)
    space, starts = Space(SIZE, {}), {}
    for _ in range(2000):
        layer = Layer("", [], [], nbytes=draw.choice([0, 1, 2, 3, 5, 8, 21]))
        movable = draw.sample(list(starts), draw.randint(0, len(starts)))
        ways = [in_the_way(starts, at, layer.nbytes) for at in range(SIZE - layer.nbytes + 1)]
        depths = [max(map(movable.index, way), default=-1) for way in ways if way <= {*movable}]
        room = space.find(layer.nbytes, movable)
        assert (room is not None) == bool(depths)
        if room:
            start, displaced = room
            assert set(displaced) == ways[start]
            assert max(map(movable.index, displaced), default=-1) == min(depths)
            for other in displaced:
                space.free(other)
                del starts[other]
            space.take(layer, start)
            starts[layer] = start
        if starts and draw.random() < 0.2:
            other = draw.choice(list(starts))
            space.free(other)
            del starts[other]
        if draw.random() < 0.02:
            space = Space(SIZE, starts)
