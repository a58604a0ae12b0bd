"""A rank's parameters and buckets, read off the real model with one layer and no storage."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from mpcore.config import ModelConfig
from mpcore.models import GPT
from mpcore.optimizer.layout import resident_groups
from mpcore.parallel import Axis, ParallelState
from mpcore.parallel.flat import pack
from mpcore.parallel.sharding import Holding, holdings
from mpcore.planner.layout import Candidate, Layout


class Sizes(NamedTuple):
    """Elements on one rank, with padding."""

    table: int
    dense: int
    """Of one layer, experts aside."""
    experts: int
    ffn: int
    """The features of an MLP or an expert."""


class Flat(NamedTuple):
    """A bucket."""

    size: int
    shards: Axis
    replicas: Axis


class Buckets(NamedTuple):
    resident: list[Flat]
    sharded: list[list[Flat]]
    """For each layer or table, in the order of use."""
    copied: list[tuple[Axis, int]]
    """Elements that other TP or PP ranks hold too, times the copies of their gradient along the data axis."""


class _Sample(NamedTuple):
    state: ParallelState
    before: list[Holding]
    layer: list[Holding]
    after: list[Holding]


def sizes(run: Candidate) -> Sizes:
    return _sizes(run.model, run.layout.tp, run.layout.ep)


@lru_cache(maxsize=256)
def _sizes(model: ModelConfig, tp: int, ep: int) -> Sizes:
    sample = _sample(model, Layout(tp, ep=ep), tp * ep, 0)
    experts = sum(held.parameter.numel() for held in sample.layer if "experts." in next(iter(held.pieces)))
    dense = sum(held.parameter.numel() for held in sample.layer) - experts
    down = [held.parameter for held in sample.layer if held.parameter.dim() == 2][-1]
    return Sizes(sample.before[0].parameter.numel(), dense, experts, down.shape[1])


def buckets(run: Candidate, pp_rank: int) -> Buckets:
    layout, pp = run.layout, run.layout.pp
    # Two stages show both ends of any pipeline, and CP changes no parameter.
    small = Layout(layout.tp, min(pp, 2), ep=layout.ep, shard_group_size=layout.shard_group_size)
    ends = (pp_rank == 0, pp_rank == pp - 1)
    layers = sum(run.stage_layers[pp_rank::pp])
    return _buckets(run.model, small, run.data, layout.shard_parameters, layers, *ends)


@lru_cache(maxsize=1024)
def _buckets(
    model: ModelConfig, layout: Layout, data: int, shard: bool, layers: int, first: bool, last: bool
) -> Buckets:
    world_size = layout.tp * layout.pp * data
    state, before, layer, _ = _sample(model, layout, world_size, 0)
    after = _sample(model, layout, world_size, layout.pp - 1).after if last else []

    def is_sharded(held: Holding) -> bool:
        return shard and bool(held.owners) and held.owners[0].shardable and state.split(held.copies)[0].size > 1

    def flat(members: Sequence[Holding]) -> Flat:
        shards, replicas = state.split(members[0].copies)
        return Flat(pack(dict(enumerate(m.parameter.numel() for m in members)), shards.size).size, shards, replicas)

    whole, sharded, copied = [], [], []
    for unit, count in ((before, int(first)), (layer, layers), (after, 1)):
        whole += [held for held in unit if not is_sharded(held)] * count
        gathered = [held for held in unit if is_sharded(held)]
        axes = dict.fromkeys(held.copies for held in gathered)
        sharded += [[flat([held for held in gathered if held.copies == axis]) for axis in axes]] * (
            count if axes else 0
        )
        copied += [
            (piece.replicas, count * torch.Size(piece.shape).numel() * state.split(held.copies)[1].size)
            for held in unit
            for piece in held.pieces.values()
            if piece.replicas.size > 1
        ]
    return Buckets([flat(members) for members in resident_groups(whole, state, None)], sharded, copied)


@lru_cache(maxsize=256)
def _sample(model: ModelConfig, layout: Layout, world_size: int, pp_rank: int) -> _Sample:
    """The first stage gets the layer."""
    state = ParallelState.unconnected(layout.parallel, world_size, pp_rank * world_size // 2, torch.device("meta"))
    gpt = GPT(model.model_copy(update={"num_layers": 1}), state, initialize=False)
    sample = _Sample(state, [], [], [])
    for held in holdings(gpt, state):
        key = next(iter(held.pieces))
        outside = sample.after if pp_rank or sample.layer else sample.before
        (sample.layer if key.startswith("layers.") else outside).append(held)
    return sample
