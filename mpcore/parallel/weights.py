"""A model's weights under their logical keys: as a checkpoint sees them, and their initial values."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mpcore.dist_checkpointing import ShardedTensor
from mpcore.parallel.sharding import Holding, draw_, holdings
from mpcore.parallel.state import ParallelState


def local_shards(model: nn.Module, state: ParallelState) -> Iterator[ShardedTensor]:
    return shards_of(holdings(model, state))


def shards_of(held: Iterable[Holding]) -> Iterator[ShardedTensor]:
    """Views of every box of these weights that this rank keeps. They may be filled before the model's next use."""
    for holding in held:
        for owner in holding.owners:
            owner.weight_cache = None
        if flat := holding.flat:
            flat.free()
            for segment in flat.segments if holding.parameter is flat.members[0].parameter else ():
                yield segment.stored(segment.of(flat.shard))
            continue
        for owner in holding.owners:
            owner.current_weight()
        for key, piece in holding.pieces.items():
            replica = piece.replicas.rank * holding.copies.size + holding.copies.rank
            data = piece.of(holding.parameter.detach())
            yield ShardedTensor(key, data, piece.global_shape, piece.global_offset, replica)


def sharded_state_dict(model: nn.Module, state: ParallelState) -> dict[str, Any]:
    """For `dist_checkpointing` to save or fill: a shard for each key, or with `shard_parameters` a list of them.

    Every rank must call it, and afresh for each load, since it drops the gathered layers that a load makes stale.
    """
    if not state.layout.shard_parameters:
        return {shard.key: shard for shard in local_shards(model, state)}
    shards: dict[str, list[ShardedTensor]] = {}
    for shard in local_shards(model, state):
        shards.setdefault(shard.key, []).append(shard)
    return shards


def initialize(model: nn.Module, state: ParallelState, seed: int) -> None:
    """Draws each matrix from the seed, its logical key and its global coordinates: the same on every layout."""
    if state.device == torch.device("meta"):
        return
    stds = {key: owner.init_std for h in holdings(model, state) for owner in h.owners[:1] for key in h.pieces}
    for shard in local_shards(model, state):
        if (std := stds.get(shard.key)) is not None:
            assert isinstance(shard.data, Tensor)
            draw_(shard.data, shard.global_offset, seed, shard.key, std)
