"""The arithmetic of flat buffers: which parameters share a bucket, and which boxes a flat range of one covers."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_ALIGNMENT = 128  # elements; every parameter and every rank's shard starts on a boundary that suits any kernel


class Entry(NamedTuple):
    size: int
    is_vector: bool
    alone: bool
    """Its replicas are on other pipeline ranks, so it needs a bucket that is laid out alike on all of them."""


class BucketPlan(NamedTuple):
    starts: dict[int, int]
    """The offset of each of its entries, by index."""
    size: int


def plan_buckets(entries: Sequence[Entry], dp: int, bucket_size: int | None = None) -> list[BucketPlan]:
    """All vectors (norms and biases, which have no weight decay) in one bucket, then the matrices in order."""
    if bucket_size is None:
        # Several buckets, so that communication overlaps, but each large enough to use the links well.
        bucket_size = min(max(sum(entry.size for entry in entries) // 8, 1 << 20), max(40, dp) << 20)
    groups = [[index for index, entry in enumerate(entries) if entry.is_vector and not entry.alone]]
    room = 0
    for index, entry in enumerate(entries):
        if entry.is_vector and not entry.alone:
            continue
        if room <= 0 or entry.alone:
            groups.append([])
            room = 0 if entry.alone else bucket_size
        groups[-1].append(index)
        room -= entry.size

    plans = []
    for group in filter(None, groups):
        starts, end = {}, 0
        for index in group:
            starts[index] = end
            end += entries[index].size + -entries[index].size % _ALIGNMENT
        plans.append(BucketPlan(starts, end + -end % (dp * _ALIGNMENT)))
    return plans


class FlatBox(NamedTuple):
    start: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]


def boxes_of_range(shape: tuple[int, ...], start: int, stop: int) -> Iterator[FlatBox]:
    """The boxes that tile elements [start, stop) of a row-major tensor: at most three for a matrix."""
    if start >= stop:
        return
    if not shape:
        yield FlatBox(0, (), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if inside == 0 and (rows := (stop - start) // row):
            yield FlatBox(start, (index, *(0 for _ in shape[1:])), (rows, *shape[1:]))
            start += rows * row
        else:
            base = index * row
            for box in boxes_of_range(shape[1:], inside, min(stop - base, row)):
                yield FlatBox(base + box.start, (index, *box.offset), (1, *box.shape))
            start = base + row
