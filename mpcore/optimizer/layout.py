"""Which parameters share a bucket."""

from collections.abc import Sequence
from typing import NamedTuple

from mpcore.parallel.flat import Packing, pack
from mpcore.parallel.sharding import Holding
from mpcore.parallel.state import ParallelState


class Entry(NamedTuple):
    size: int
    is_vector: bool
    alone: bool
    """Its replicas are on other pipeline ranks, so it needs a bucket that is laid out alike on all of them."""

    @classmethod
    def of(cls, holding: Holding) -> "Entry":
        tied = any(piece.replicas.name == "pp" for piece in holding.pieces.values())
        return cls(holding.parameter.numel(), holding.parameter.dim() < 2, tied)


def plan_buckets(entries: Sequence[Entry], dp: int, bucket_size: int | None = None) -> list[Packing]:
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
    return [pack({index: entries[index].size for index in group}, dp) for group in groups if group]


def resident_groups(held: Sequence[Holding], state: ParallelState, bucket_size: int | None) -> list[list[Holding]]:
    """The buckets of parameters that every rank keeps whole: dense ones and experts' apart, in the order of use."""
    groups = []
    for copies in dict.fromkeys(holding.copies for holding in held):
        indices = [index for index, holding in enumerate(held) if holding.copies == copies]
        entries = [Entry.of(held[index]) for index in indices]
        plans = plan_buckets(entries, state.split(copies)[0].size, bucket_size)
        groups += [[indices[index] for index in plan.starts] for plan in plans]
    groups.sort(key=lambda group: (held[group[0]].parameter.dim() > 1, group[0]))
    return [[held[index] for index in group] for group in groups]
