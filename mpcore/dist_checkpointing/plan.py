"""Who writes which chunk into which file, and who sends the pieces. A pure function of every rank's shards."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch

from mpcore.dist_checkpointing.boxes import Box, Shape, box_at, cut, grid, slab_shape, tiling_flaw, volume
from mpcore.dist_checkpointing.memory import MIB
from mpcore.dist_checkpointing.storage import FRAME_LIMIT, Layout, Storage
from mpcore.dist_checkpointing.tensors import ShardedTensor
from mpcore.errors import CheckpointError

CHUNK_BYTES = 8 * MIB  # also the limit of a file of several small chunks
ROUND_BYTES = 32 * MIB  # what a rank sends, and what it receives, in one round


class ShardInfo(NamedTuple):
    key: str
    dtype: torch.dtype
    shape: Shape
    box: Box
    replica_id: int
    master: bool

    @classmethod
    def of(cls, shard: ShardedTensor) -> "ShardInfo":
        box = box_at(shard.global_offset, shard.data.shape)
        return cls(shard.key, shard.data.dtype, shard.global_shape, box, shard.replica_id, shard.master)


class Chunk(NamedTuple):
    key: str
    position: Shape
    parts: list[int]  # indices into the writer's own parts
    received: list[int]  # indices into the round's receives


@dataclass
class Round:
    files: dict[str, list[Chunk]] = field(default_factory=dict)
    sends: list[tuple[int, int, int]] = field(default_factory=list)  # peer, bytes, index of the part
    receives: list[tuple[int, int, Box]] = field(default_factory=list)  # peer, bytes, box


@dataclass
class RankPlan:
    parts: list[tuple[int, Box]] = field(default_factory=list)  # index of a local shard, and a box that it supplies
    rounds: list[Round] = field(default_factory=list)  # the first needs no communication
    layouts: dict[str, Layout] = field(default_factory=dict)
    described: list[str] = field(default_factory=list)  # keys whose metadata this rank writes
    supplied_bytes: int = 0
    written_bytes: int = 0


@dataclass
class Plan:
    layouts: dict[str, Layout]
    ranks: list[RankPlan]

    def file_names(self) -> list[str]:
        return [name for rank in self.ranks for round_ in rank.rounds for name in round_.files]


class _Piece(NamedTuple):
    box: Box
    size: int  # in bytes
    shard_box: Box


_Holders = dict[Box, dict[int, int]]  # for each box, the ranks that hold it, and the shard's index on each
_Cells = dict[Shape, list[_Piece]]


def make_plan(shards_by_rank: Sequence[Sequence[ShardInfo]], storage: Storage) -> Plan:
    by_key: dict[str, list[tuple[int, int, ShardInfo]]] = defaultdict(list)
    for rank, shards in enumerate(shards_by_rank):
        for index, shard in enumerate(shards):
            by_key[shard.key].append((rank, index, shard))

    layouts: dict[str, Layout] = {}
    chunks: list[tuple[str, Shape, list[_Piece], _Holders]] = []
    known: dict[object, tuple[Layout, _Cells]] = {}  # moments and layers repeat the same few shardings
    for key, entries in by_key.items():
        first, holders, primary = _holders(key, entries)
        sharding = (first.dtype, first.shape, tuple(holders), primary)
        if sharding not in known:
            known[sharding] = _cut_into_chunks(first, holders, primary)
        layouts[key], cells = known[sharding]
        chunks += [(key, position, pieces, holders) for position, pieces in cells.items()]
    storage.check(layouts)

    builder = _Builder(layouts, len(shards_by_rank), storage)
    # Chunks that only one rank can write go first, so that the others even out the load.
    for chunk in sorted(chunks, key=lambda chunk: len(chunk[2]) > 1 or len(chunk[3][chunk[2][0].shard_box]) > 1):
        builder.assign(*chunk)
    return builder.finish()


def chunk_shape(shape: Shape, itemsize: int, boxes: Collection[Box]) -> Shape:
    """At most CHUNK_BYTES, and aligned to the shards along each axis where they are regular and not too small."""
    cell = [_period(size, {box[axis][0] for box in boxes}) for axis, size in enumerate(shape)]
    for axis, size in enumerate(shape):
        cell_bytes, count = prod(cell) * itemsize, prod(grid(shape, tuple(cell)))
        if cell_bytes >= (CHUNK_BYTES // 2 if count > 8 else CHUNK_BYTES // 64):
            break
        cell[axis] = max(size, 1)
    return slab_shape(tuple(cell), CHUNK_BYTES // itemsize)


def _period(size: int, starts: set[int]) -> int:
    """The smallest step at whose every multiple a shard starts, and which pads the last chunk only a little."""
    for step in sorted(starts - {0}):
        if -size % step <= size // 32 and all(start in starts for start in range(step, size, step)):
            return step
    return max(size, 1)


def _holders(key: str, entries: list[tuple[int, int, ShardInfo]]) -> tuple[ShardInfo, _Holders, tuple[Box, ...]]:
    """A shard that speaks for the tensor, who holds each box, and the boxes of replica 0."""
    first_rank, _, first = next((entry for entry in entries if entry[2].master), entries[0])
    holders: _Holders = defaultdict(dict)
    owners: dict[tuple[Box, int], int] = {}
    for rank, index, shard in entries:
        counts = shard.master == first.master
        if shard.shape != first.shape or (counts and shard.dtype != first.dtype):
            raise CheckpointError(
                f"{key}: shape {first.shape} and {first.dtype} on rank {first_rank}, "
                f"but shape {shard.shape} and {shard.dtype} on rank {rank}"
            )
        if counts and volume(shard.box):
            if (shard.box, shard.replica_id) in owners:
                raise CheckpointError(
                    f"{key}: shards overlap: rank {owners[shard.box, shard.replica_id]} and rank {rank} both give "
                    f"{list(shard.box)} as replica {shard.replica_id}; copies need different replica ids"
                )
            owners[shard.box, shard.replica_id] = rank
            holders[shard.box][rank] = index
    return first, holders, tuple([box for box, replica_id in owners if replica_id == 0])


def _cut_into_chunks(tensor: ShardInfo, boxes: Collection[Box], primary: Collection[Box]) -> tuple[Layout, _Cells]:
    flaw = tiling_flaw(tensor.shape, boxes) if prod(tensor.shape) else None
    if flaw and 0 < len(primary) < len(boxes):  # other replicas may be cut differently
        boxes, flaw = primary, tiling_flaw(tensor.shape, primary)
    if flaw:
        raise CheckpointError(f"{tensor.key}: {flaw} of shape {tensor.shape}")
    layout = Layout(tensor.dtype, tensor.shape, chunk_shape(tensor.shape, tensor.dtype.itemsize, boxes))
    cells: _Cells = defaultdict(list)
    for box in boxes:
        for position, piece in cut(box, layout.chunk_shape):
            cells[position].append(_Piece(piece, volume(piece) * tensor.dtype.itemsize, box))
    return layout, cells


class _Builder:
    def __init__(self, layouts: dict[str, Layout], world_size: int, storage: Storage) -> None:
        self._layouts, self._storage = layouts, storage
        self._ranks = [RankPlan(rounds=[Round()]) for _ in range(world_size)]
        self._written = [0] * world_size
        self._sent: list[Counter[int]] = [Counter()]  # for each round, bytes by rank
        self._received: list[Counter[int]] = [Counter()]
        self._latest_round = [1] * world_size
        self._open_files: dict[tuple[int, int], tuple[str, int]] = {}  # by rank and round: name and bytes so far
        self._file_counts = [0] * world_size

    def assign(self, key: str, position: Shape, pieces: list[_Piece], holders: _Holders) -> None:
        held: dict[int, int] = defaultdict(int)
        for piece in pieces:
            for rank in holders[piece.shard_box]:
                held[rank] += piece.size
        # A byte that need not be sent is worth several bytes of imbalance.
        writer = min(held, key=lambda rank: self._written[rank] - 4 * held[rank])
        chunk = Chunk(key, position, [], [])
        remote = []
        for piece in pieces:
            ranks = holders[piece.shard_box]
            supplier = writer if writer in ranks else min(ranks, key=lambda rank: self._ranks[rank].supplied_bytes)
            plan = self._ranks[supplier]
            if supplier == writer:
                chunk.parts.append(len(plan.parts))
            else:
                remote.append((supplier, len(plan.parts), piece))
            plan.parts.append((ranks[supplier], piece.box))
            plan.supplied_bytes += piece.size

        number = self._round_with_room(writer, remote) if remote else 0
        round_ = self._ranks[writer].rounds[number]
        for supplier, part, piece in remote:
            self._ranks[supplier].rounds[number].sends.append((writer, piece.size, part))
            chunk.received.append(len(round_.receives))
            round_.receives.append((supplier, piece.size, piece.box))
        layout = self._ranks[writer].layouts[key] = self._layouts[key]
        size = prod(self._storage.stored_shape(layout, position)) * layout.dtype.itemsize
        round_.files.setdefault(self._file_for(chunk, size, writer, number), []).append(chunk)
        self._written[writer] += size

    def finish(self) -> Plan:
        for index, (key, layout) in enumerate(self._layouts.items()):
            plan = self._ranks[index % len(self._ranks)]
            plan.described.append(key)
            plan.layouts[key] = layout
        for plan, written in zip(self._ranks, self._written, strict=True):
            plan.written_bytes = written
        return Plan(self._layouts, self._ranks)

    def _round_with_room(self, writer: int, remote: list[tuple[int, int, _Piece]]) -> int:
        room = ROUND_BYTES - sum(piece.size for _, _, piece in remote)
        number = self._latest_round[writer]
        while number < len(self._sent) and (
            self._received[number][writer] > room or any(self._sent[number][rank] > room for rank, _, _ in remote)
        ):
            number += 1
        if number == len(self._sent):
            self._sent.append(Counter())
            self._received.append(Counter())
            for plan in self._ranks:
                plan.rounds.append(Round())
        for rank, _, piece in remote:
            self._sent[number][rank] += piece.size
            self._received[number][writer] += piece.size
        self._latest_round[writer] = number
        return number

    def _file_for(self, chunk: Chunk, size: int, writer: int, number: int) -> str:
        name, used = self._open_files.get((writer, number), ("", CHUNK_BYTES))
        if not self._storage.packs_chunks or used + size > CHUNK_BYTES:
            name, used = self._storage.file_name(chunk.key, chunk.position, writer, self._file_counts[writer]), 0
            self._file_counts[writer] += 1
        self._open_files[writer, number] = name, used + size + FRAME_LIMIT
        return name
