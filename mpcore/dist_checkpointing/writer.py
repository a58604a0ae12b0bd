"""Carrying out one rank's plan: exchange the pieces of chunks that span ranks, and write the files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import numpy as np

from mpcore.dist_checkpointing.boxes import Box, Shape, cell_box, corner, extent
from mpcore.dist_checkpointing.group import Group, compute_threads
from mpcore.dist_checkpointing.manifest import crc32c, pack_checksums, running_checksums
from mpcore.dist_checkpointing.memory import BufferPool, as_bytes, copy_out, in_host_memory, raw_array, shaped, window
from mpcore.dist_checkpointing.plan import CHUNK_BYTES, Chunk, RankPlan, Round
from mpcore.dist_checkpointing.storage import Storage
from mpcore.dist_checkpointing.stores import PAGE, Store, folders_of
from mpcore.dist_checkpointing.tensors import ShardedTensor

Part = tuple[ShardedTensor, Box]
_Received = list[tuple[Box, np.ndarray]]


@dataclass
class Written:
    """One rank's share of the manifest."""

    chunks: list[tuple[str, Shape, tuple[str, int, int, int, str]]] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)


class Writer:
    def __init__(self, group: Group, store: Store, storage: Storage, plan: RankPlan, parts: Sequence[Part]) -> None:
        self._group, self._store, self._storage, self._plan, self._parts = group, store, storage, plan, parts
        self._buffers = BufferPool(CHUNK_BYTES + PAGE)
        self._written = Written()
        self._unsynced: list[str] = []

    def write(self) -> Written:
        """Collective. Returns once every rank's files are durable."""
        plan = self._plan
        metadata = [
            item for key in plan.described for item in self._storage.tensor_metadata(key, plan.layouts[key]).items()
        ]
        for number, round_ in enumerate(plan.rounds):
            received = self._exchange(round_) if number else []
            jobs = [partial(self._write_chunks, name, chunks, received) for name, chunks in round_.files.items()]
            jobs += [partial(self._write_whole, *item) for item in metadata if number == 0]
            self._group.run(lambda job: job(), jobs, self._store.threads)
            del received, jobs  # before the next round's buffers exist
        self._group.run(self._store.sync, [*self._unsynced, *folders_of(self._written.sizes)], self._store.threads)
        return self._written

    def _exchange(self, round_: Round) -> _Received:
        (sent, sent_sizes, outgoing), (received, received_sizes, incoming) = self._group.each(
            lambda: [_arrange(messages, self._group.size) for messages in (round_.sends, round_.receives)]
        )

        def pack(index: int) -> None:
            shard, box = self._parts[round_.sends[index][2]]
            copy_out(shard, box, shaped(outgoing[index], extent(box), shard.data.dtype))

        self._group.run(pack, range(len(outgoing)), compute_threads())
        self._group.all_to_all(received, sent, received_sizes, sent_sizes)
        return [(box, content) for (_, _, box), content in zip(round_.receives, incoming, strict=True)]

    def _write_whole(self, name: str, content: bytes) -> None:
        self._write(name, [content])
        self._written.checksums[name] = crc32c(content)

    def _write(self, name: str, parts: list[Any], aligned: np.ndarray | None = None) -> None:
        if not self._store.write_bulk(name, parts, aligned):
            self._unsynced.append(name)
        self._written.sizes[name] = sum(map(len, parts))

    def _write_chunks(self, name: str, chunks: list[Chunk], received: _Received) -> None:
        with self._buffers.borrow() as buffer:
            start, in_place = 0, None
            for chunk in chunks:
                layout = self._plan.layouts[chunk.key]
                shape = self._storage.stored_shape(layout, chunk.position)
                first = start + self._storage.header_size(layout.dtype, shape)
                last = first + prod(shape) * layout.dtype.itemsize
                if len(chunks) == 1 and not self._store.direct:
                    in_place = self._contiguous(chunk, shape)
                if in_place is None:
                    self._assemble(chunk, shaped(buffer[first:], shape, layout.dtype), received)
                payload = buffer[first:last] if in_place is None else in_place
                running = running_checksums(payload)
                header, trailer = self._storage.frame(layout.dtype, shape, payload, running[-1])
                if in_place is None:
                    buffer.data[start:first], buffer.data[last : last + len(trailer)] = header, trailer
                record = (name, start, len(header), len(trailer), pack_checksums(header, running, trailer))
                self._written.chunks.append((chunk.key, chunk.position, record))
                start = last + len(trailer)
            if in_place is None:
                self._write(name, [buffer[:start]], aligned=buffer)
            else:
                self._write(name, [header, in_place, trailer])

    def _contiguous(self, chunk: Chunk, shape: Shape) -> np.ndarray | None:
        """The chunk's bytes where they already lie in one run of host memory."""
        shard, box = self._parts[chunk.parts[0]]
        if extent(box) != shape or not in_host_memory(shard.data):
            return None
        array = window(raw_array(shard.data), box, shard.global_offset)
        return as_bytes(array) if array.flags.c_contiguous else None

    def _assemble(self, chunk: Chunk, out: np.ndarray, received: _Received) -> None:
        layout = self._plan.layouts[chunk.key]
        whole = cell_box(chunk.position, layout.chunk_shape, layout.shape)
        origin = corner(whole)
        if extent(whole) != out.shape:
            out.fill(0)
        for index in chunk.parts:
            shard, box = self._parts[index]
            copy_out(shard, box, window(out, box, origin))
        for index in chunk.received:
            box, content = received[index]
            np.copyto(window(out, box, origin), shaped(content, extent(box), layout.dtype))


def _arrange(messages: Sequence[tuple[int, int, Any]], ranks: int) -> tuple[np.ndarray, list[int], list[np.ndarray]]:
    """A buffer ordered by peer, the bytes for each peer, and each message's place in it, aligned for any dtype."""
    sizes, starts, end = [0] * ranks, [0] * len(messages), 0
    for index in sorted(range(len(messages)), key=lambda index: messages[index][0]):
        peer, size, _ = messages[index]
        size += -size % 16
        starts[index] = end
        sizes[peer] += size
        end += size
    buffer = np.empty(end, np.uint8)
    return buffer, sizes, [buffer[start:] for start in starts]
