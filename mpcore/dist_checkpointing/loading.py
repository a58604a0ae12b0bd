"""Loading: each rank reads the boxes that it wants from any source."""

import logging
from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpcore.dist_checkpointing import folder
from mpcore.dist_checkpointing.boxes import Box, box_at, corner, extent, slices, volume, whole
from mpcore.dist_checkpointing.dcp_reader import DcpCheckpoint
from mpcore.dist_checkpointing.errors import DamagedCheckpointError
from mpcore.dist_checkpointing.group import Group
from mpcore.dist_checkpointing.manifest import MANIFEST
from mpcore.dist_checkpointing.memory import BufferPool, as_bytes, in_host_memory, raw_array, synchronize
from mpcore.dist_checkpointing.plan import CHUNK_BYTES
from mpcore.dist_checkpointing.reader import Checkpoint
from mpcore.dist_checkpointing.source import Source, StoredSource, check_convertible, read_through_buffer
from mpcore.dist_checkpointing.state import Globs, empty_dicts, matches, shards_of, with_values
from mpcore.dist_checkpointing.stores import Location, open_store
from mpcore.dist_checkpointing.tensors import ShardedTensor
from mpcore.errors import CheckpointError

logger = logging.getLogger(__name__)


class KeyReport(NamedTuple):
    missing: list[str]  # tensors and values that some rank wants and the source lacks
    unexpected: list[str]  # tensors that the source has and no rank wants


def open_checkpoint(path: Location) -> StoredSource:
    """Open one checkpoint of mpcore's or of stock DCP. Not collective, and reads no tensors."""
    store = folder.current(open_store(path))
    match folder.status(store):
        case "complete":
            return Checkpoint(store)
        case "dcp":
            return DcpCheckpoint(store)
        case "unfinished":
            raise CheckpointError(f"{store} is an incomplete checkpoint: its save did not finish")
        case "other":
            raise DamagedCheckpointError(f"{store} is not a checkpoint: it has no {MANIFEST}")
    raise CheckpointError(f"there is no checkpoint at {store}")


def load(
    state: Any,
    source: Location | Source,
    *,
    strict: bool | Literal["exact"] = True,
    ignore: Globs = (),
    alone: bool = False,
) -> Any:
    """Fill the state's tensors in place, and return its tree with each shard's data and the saved values. Collective.

    Anything that the state has and the source lacks is an error, unless `strict` is False. With "exact", so is a
    stored tensor that no rank wants. Keys and paths that match an `ignore` glob are left as they are.
    """
    with Group(alone) as group:
        opened, shards, tree, report = _match(group, state, source, ignore)
        problems = [f"lacks {_some(report.missing)}"] if report.missing else []
        if strict == "exact" and report.unexpected:
            problems.append(f"has the unexpected {_some(report.unexpected)}")
        elif strict and report.unexpected:
            group.each(lambda: _refuse_unfilled(state, report.unexpected))
        if problems:
            message = f"{_name(opened)} {' and '.join(problems)}"
            if strict:
                raise CheckpointError(message)
            if group.rank == 0:
                logger.warning("%s", message)
        _fill(group, opened, [shard for shard in shards if shard.key in opened.tensors])
    return tree


def _refuse_unfilled(state: Any, unexpected: list[str]) -> None:
    for path in empty_dicts(state):
        if keys := [key for key in unexpected if key.startswith(f"{path}.")]:
            raise CheckpointError(
                f"{path} is empty, so the stored {_some(keys)} would not be loaded. A torch.optim optimizer has no "
                "state before its first step: torch.distributed.checkpoint.state_dict.get_state_dict makes it"
            )


def compare_keys(state: Any, source: Location | Source, *, ignore: Globs = (), alone: bool = False) -> KeyReport:
    """What a load would miss and what it would leave, over all ranks. Collective."""
    with Group(alone) as group:
        return _match(group, state, source, ignore)[3]


def load_plain_tensors(source: Location | Source, *, ignore: Globs = ()) -> dict[str, Tensor]:
    """Every tensor whole, by its key, in this process alone."""
    source = source if isinstance(source, Source) else open_checkpoint(source)
    tensors = {
        key: torch.empty(shape, dtype=dtype, device="cpu")
        for key, (shape, dtype) in source.tensors.items()
        if not matches(key, ignore)
    }
    load(tensors, source, alone=True)
    return tensors


def differences(first: Source, second: Source) -> Iterator[str]:
    """How the tensors of two sources differ, bit for bit, in bounded memory."""
    for key in sorted(first.tensors.keys() | second.tensors.keys()):
        ours, theirs = first.tensors.get(key), second.tensors.get(key)
        if ours is None or theirs is None:
            yield f"{key}: only in the {'second' if ours is None else 'first'}"
        elif ours != theirs:
            yield f"{key}: {tuple(ours.shape)} {ours.dtype} against {tuple(theirs.shape)} {theirs.dtype}"
        else:
            count = 0
            for piece in first.pieces(key, whole(ours.shape)):
                pair = torch.empty(2, *extent(piece), dtype=ours.dtype, device="cpu")
                first.read(key, corner(piece), pair[0])
                second.read(key, corner(piece), pair[1])
                left, right = as_bytes(raw_array(pair)).reshape(2, -1, ours.dtype.itemsize)
                count += 0 if np.array_equal(left, right) else (left != right).any(1).sum()
            if count:
                yield f"{key}: {count:,} of {prod(ours.shape):,} elements differ"


def _match(
    group: Group, state: Any, source: Location | Source, ignore: Globs
) -> tuple[Source, list[ShardedTensor], Any, KeyReport]:
    missing: list[str] = []

    def prepare() -> tuple[Source, list[ShardedTensor], Any]:
        opened = source if isinstance(source, Source) else open_checkpoint(source)
        shards = shards_of(state, group.rank, ignore)
        for shard in shards:
            if (stored := opened.tensors.get(shard.key)) is None:
                missing.append(shard.key)
            elif tuple(stored.shape) != shard.global_shape:
                raise CheckpointError(
                    f"{shard.key} is stored with shape {tuple(stored.shape)}, not {shard.global_shape}"
                )
            else:
                check_convertible(shard.key, stored.dtype, shard.data.dtype)
        synchronize(shards)
        return opened, shards, with_values(state, opened.values, missing, ignore)

    def report(offers: list[tuple[list[str], set[str], str | None]]) -> KeyReport:
        lacking, keys, fingerprints = zip(*offers, strict=True)
        for rank, fingerprint in enumerate(fingerprints):
            if fingerprint != opened.fingerprint:  # as when a run saves a newer one while its folder is being opened
                raise CheckpointError(
                    f"rank {rank} has opened another checkpoint than rank 0 ({_name(opened)}); "
                    "give all ranks the same one, or pass alone=True"
                )
        wanted = set().union(*keys)
        unexpected = [key for key in opened.tensors if key not in wanted and not matches(key, ignore)]
        return KeyReport(sorted(set().union(*lacking)), sorted(unexpected))

    opened, shards, tree = group.each(prepare)
    return opened, shards, tree, group.decide((missing, {shard.key for shard in shards}, opened.fingerprint), report)


def _fill(group: Group, source: Source, shards: list[ShardedTensor]) -> None:
    buffers = BufferPool(CHUNK_BYTES)

    def pieces(master: bool) -> Iterable[tuple[ShardedTensor, Box]]:
        for shard in shards:
            if shard.master == master and volume(box := box_at(shard.global_offset, shard.data.shape)):
                yield from ((shard, piece) for piece in source.pieces(shard.key, box))

    def read(task: tuple[ShardedTensor, Box]) -> None:
        shard, piece = task
        if in_host_memory(shard.data) and shard.data.dtype == source.tensors[shard.key].dtype:
            source.read(shard.key, corner(piece), shard.data.detach()[slices(piece, shard.global_offset)])
        else:
            read_through_buffer(source, shard, piece, buffers)

    # Masters go last and apart, since one may write into the memory of its own copy.
    for master in (False, True):
        group.run(read, pieces(master), source.threads)
    synchronize(shards)
    torch.autograd.graph.increment_version([shard.data for shard in shards if isinstance(shard.data, Tensor)])


def _name(source: Source) -> str:
    return getattr(source, "path", "the source")


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
