"""A statistic names the ranks that must agree on it. Its reduction and its place in a checkpoint both follow."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from mpcore.dist_checkpointing import ShardedTensor
from mpcore.parallel import Axis
from mpcore.parallel.collectives import all_reduce, packed_


class Statistic(NamedTuple):
    """A range of a logical vector. It exists before any token is seen, so no rank can lack one that its peers have."""

    values: Tensor
    axes: tuple[Axis, ...]
    """The ranks that hold a part or a replica of what these values describe."""
    start: int = 0
    total: int = 1

    def shard(self, key: str) -> ShardedTensor:
        replica = 0
        for axis in self.axes:
            replica = replica * axis.size + axis.rank
        return ShardedTensor(key, self.values, (self.total,), (self.start,), replica)


def reduce_(statistics: Iterable[Statistic], op: dist.ReduceOp.RedOpType) -> None:
    """One packed collective for each group. The members of a group hold the same layers, so they pack alike."""
    by_axis: dict[Axis, list[Tensor]] = defaultdict(list)
    for statistic in statistics:
        for axis in statistic.axes:
            if axis.size > 1:
                by_axis[axis].append(statistic.values)
    for axis, vectors in by_axis.items():
        packed_(partial(all_reduce, axis=axis, op=op), vectors)
