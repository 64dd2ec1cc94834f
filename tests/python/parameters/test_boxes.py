"""Boxes and regions, against PyTorch's own indexing."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from farstep._tensors.boxes import covering, region_of


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 5), max_size=4), st.data())
def test_boxes_cover_a_range_in_order_and_each_is_a_region(shape, data):
    size = math.prod(shape)
    start = data.draw(st.integers(0, size))
    stop = data.draw(st.integers(start, size))
    numbers, covered = torch.arange(size).view(shape), []
    for box in covering(shape, start, stop):
        offset, run, stride, count = region_of(shape, box) or (0, size, 0, 1)
        inside = [offset + i * stride + j for i in range(count) for j in range(run)]
        assert inside == numbers[box].flatten().tolist()
        covered += inside
    assert covered == list(range(start, stop))
