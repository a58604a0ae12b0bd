"""A copy in host memory of what this rank supplies to a save, in a buffer that is kept between saves."""

import socket
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from mpcore.dist_checkpointing.boxes import corner, extent, volume
from mpcore.dist_checkpointing.group import Group, compute_threads
from mpcore.dist_checkpointing.host import available_memory
from mpcore.dist_checkpointing.memory import allocate, as_tensor, copy_out, pin, shaped, synchronize
from mpcore.dist_checkpointing.tensors import ShardedTensor
from mpcore.dist_checkpointing.writer import Part

_USABLE_FRACTION = 0.8


class Snapshot:
    def __init__(self, parts: Sequence[Part]) -> None:
        sizes = [volume(box) * shard.data.dtype.itemsize for shard, box in parts]
        starts = [0, *accumulate(size + -size % 64 for size in sizes)]
        buffer = allocate(starts.pop())
        if gpu := next((shard.data.device for shard, _ in parts if shard.data.device.type == "cuda"), None):
            pin(buffer, gpu, self)
        self._arrays: list[np.ndarray] = []
        self.parts: list[Part] = []
        for (shard, box), start in zip(parts, starts, strict=True):
            self._arrays.append(shaped(buffer[start:], extent(box), shard.data.dtype))
            data = as_tensor(self._arrays[-1], shard.data.dtype)
            self.parts.append((ShardedTensor(shard.key, data, shard.global_shape, corner(box)), box))

    def take(self, group: Group, parts: Sequence[Part]) -> None:
        def copy(index: int) -> None:
            copy_out(*parts[index], self._arrays[index], non_blocking=True)

        group.run(copy, range(len(parts)), compute_threads())
        synchronize(shard for shard, _ in parts)


def shortfall(group: Group, needed: int, limit: int | None) -> str | None:
    """Why the snapshots of all ranks on some host would not fit there, or None. Collective."""

    def judge(offers: list[tuple[str, int, int]]) -> str | None:
        totals: Counter[str] = Counter()
        for host, size, _ in offers:
            totals[host] += size
        for host, _, room in offers:
            if totals[host] > room:
                return f"{host} would need {totals[host] / 2**30:.2f} GiB and can spare {room / 2**30:.2f} GiB"
        return None

    room = int(available_memory() * _USABLE_FRACTION) if limit is None else limit
    return group.decide((socket.gethostname(), needed, room), judge)
