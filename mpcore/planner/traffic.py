"""The collectives of a step. The time model prices the same ones that `step_traffic` counts."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from mpcore.parallel import Axis
from mpcore.parallel.gathering import Foresight
from mpcore.pipeline.schedule import Kind, Pass, deferring_stages, rank_passes
from mpcore.planner.layout import Candidate
from mpcore.planner.parameters import Flat, buckets

_MOST_ROUNDS = 128  # of micro batches; the gathers and reductions of a longer step are scaled from these


class Collective(NamedTuple):
    kind: str
    axis: Axis
    size: int
    """Bytes of the whole tensor: an all-gather's result, a reduce-scatter's input."""
    phase: Kind = Kind.FORWARD
    overlapped: bool = False
    """Whether a matrix product runs beside it."""


def layer_collectives(run: Candidate) -> list[Collective]:
    """Of one layer and one micro batch."""
    state, moe, (gather, total) = run.state, run.model.moe, _region(run)
    qkv, attended = (Collective("all_to_all", state.cp, size) for size in run.exchanged_heads)
    fp8 = run.config.train.precision == "fp8"
    operand = gather._replace(size=gather.size // 2) if fp8 else gather
    # Backward through a row-parallel layer and a column-parallel one, which gathers its input again.
    pair = [
        operand._replace(phase=Kind.BACKWARD),
        operand._replace(phase=Kind.WEIGHT, overlapped=True),
        total._replace(phase=Kind.BACKWARD, overlapped=not run.defers),
    ]
    forward = [operand, qkv, attended, total, gather if moe else operand]
    backward = [*pair, *_in_backward([attended, qkv]), attended._replace(phase=Kind.WEIGHT)]
    if moe:
        rows = Collective("all_to_all", state.ep, moe.top_k * run.hidden)
        forward += [Collective("all_to_all", state.ep, 8 * moe.num_experts), rows, rows]
        backward += _in_backward([gather, rows, rows, total])
    else:
        backward += pair
    if fp8:  # each matrix's scales: the input's and the weight's, then the gradient's
        experts = moe.num_experts // state.ep.size if moe else 1
        forward += [Collective("all_reduce", state.tp, 8 * count) for count in (1, 1, experts, experts)]
        backward += [Collective("all_reduce", state.tp, 4 * count, Kind.BACKWARD) for count in (1, 1, experts, experts)]
    if run.layout.recompute == "full":  # which stops at the last tensor that backward needs
        backward += _in_backward(forward if moe and not run.model.dropout else [*forward, total])
    return [each for each in (*forward, total, *backward) if each.axis.size > 1]


def table_collectives(run: Candidate) -> list[Collective]:
    """Of the embedding or the output layer, and one micro batch."""
    return list(_region(run))


def _region(run: Candidate) -> tuple[Collective, Collective]:
    """Entering and leaving the tensor-parallel region."""
    tp, splits = run.state.tp, run.layout.sequence_parallel
    total = Collective("reduce_scatter" if splits else "all_reduce", tp, run.hidden)
    return Collective("all_gather", tp if splits else Axis(), run.hidden), total


def _in_backward(collectives: list[Collective]) -> list[Collective]:
    return [each._replace(phase=Kind.BACKWARD) for each in collectives]


def step_traffic(run: Candidate) -> Counter[tuple[str, str]]:
    """The bytes of `forward_backward` and the optimizer's step, summed over all ranks, by collective and axis."""
    totals: Counter[tuple[str, str]] = Counter()
    for rank in range(run.layout.pp):
        for count, (kind, axis, size, *_) in (*_activations(run, rank), *_parameters(run, rank)):
            totals[kind, axis.name] += count * size * run.world_size // run.layout.pp if axis.size > 1 else 0
        for axis, elements in buckets(run, rank).copied:  # each lies in one shard, so they count once over those
            totals["all_reduce", axis.name] += 4 * elements * run.layout.tp
    return +totals


def _activations(run: Candidate, rank: int) -> Iterator[tuple[int, Collective]]:
    state, (count, rows) = run.state, run.batching
    layers, first, last = sum(run.stage_layers[rank :: state.pp.size]), rank == 0, rank == state.pp.size - 1
    yield from ((count * layers, each) for each in layer_collectives(run))
    yield from ((count * (first + last), each) for each in table_collectives(run))
    yield count * last, Collective("all_gather", state.tp, 8 * run.tokens * state.tp.size)  # the logits' statistics
    yield count * (2 * run.chunks - first - last), Collective("send", state.pp, run.residual)
    if moe := run.model.moe:
        yield count * layers, Collective("all_reduce", state.cp, 4 * rows * moe.num_experts)
    # The count of scored tokens, the loss, and the gradient's norm.
    for axis, size in ((state.dp, 8), (state.pp, 4), (state.data, 4), (state.world, 8)):
        yield 1, Collective("all_reduce", axis, size)


def _parameters(run: Candidate, rank: int) -> Iterator[tuple[int, Collective]]:
    resident, sharded, _ = buckets(run, rank)
    flats = [(flat, 1, 1) for flat in resident]
    if sharded:
        count, pp = run.batching[0], run.layout.pp
        followed = min(count, _MOST_ROUNDS * pp + count % pp)  # the remainder sets how far a rank runs ahead
        passes = rank_passes(run.layout.schedule, pp, run.chunks, followed, rank)
        gathers, reductions = _sharded_uses(run, rank, passes, sharded)
        flats += [
            (flat, gathers[i] * count // followed, reductions[i, j] * count // followed)
            for i, unit in enumerate(sharded)
            for j, flat in enumerate(unit)
        ]
    for flat, gathered, reduced in flats:
        yield gathered, Collective("all_gather", flat.shards, run.width * flat.size)
        yield reduced, Collective("reduce_scatter", flat.shards, 4 * flat.size)
        yield 1, Collective("all_reduce", flat.replicas, 4 * flat.size // flat.shards.size)


def _sharded_uses(
    run: Candidate, rank: int, passes: list[Pass], units: list[list[Flat]]
) -> tuple[Counter[int], Counter[tuple[int, int]]]:
    """How often each layer or table is gathered in a step after the first few, and each of its buckets reduced."""
    pp, last, deferring = run.layout.pp, len(run.stage_layers) - 1, deferring_stages(passes)
    output = 0 if pp == 1 and run.model.tie_embeddings else len(units) - 1
    layers, start = {}, int(rank == 0)
    for stage in range(rank, last + 1, pp):
        layers[stage], start = range(start, start + run.stage_layers[stage]), start + run.stage_layers[stage]
    used: list[int] = []
    filled: list[int] = []
    for kind, stage, _ in passes:
        embedding, head = [0] * (stage == 0), [output] * (stage == last)
        if kind == Kind.FORWARD:
            used += [*embedding, *layers[stage], *head]
            filled += head
        if kind == Kind.BACKWARD:
            used += reversed(layers[stage])
        if kind == (Kind.WEIGHT if stage in deferring else Kind.BACKWARD):
            filled += [*reversed(layers[stage]), *embedding]

    foresight = Foresight(len(units))
    for _ in range(3):
        gathers: Counter[int] = Counter()
        whole: set[int] = set()
        for unit in used:
            foresight.use(unit)
            gathers.update(set(foresight.wanted) - whole)
            whole = set(foresight.wanted)
    in_turn = ((unit, index) for unit in filled for index in range(len(units[unit])))
    return gathers, Counter(bucket for bucket, _ in groupby(in_turn))
