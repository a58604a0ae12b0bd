"""A schedule is data: for each pipeline rank, the order of its passes. Stage s is on rank s % pp."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate, groupby, islice, pairwise
from typing import NamedTuple

from mpcore.config.layout import ScheduleName


class Kind(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    WEIGHT = 2
    """The weight gradients that a backward pass put off. In a stage with no such passes, backward does it all."""


class Pass(NamedTuple):
    kind: Kind
    stage: int
    micro_batch: int


Schedule = list[list[Pass]]


def make_schedule(name: ScheduleName, pp: int, chunks: int, micro_batches: int) -> Schedule:
    return [rank_passes(name, pp, chunks, micro_batches, rank) for rank in range(pp)]


def rank_passes(name: ScheduleName, pp: int, chunks: int, micro_batches: int, rank: int) -> list[Pass]:
    """A rank runs some forward passes ahead, and then alternates. With several chunks it takes them in turn.

    `zero_bubble` is ZB-H1 (Qi et al., 2023): gradients travel on before the weights' are formed, and rank r keeps r
    weight passes back, to fill its wait at the end of the step.
    """
    lengths = round_lengths(pp, chunks, micro_batches)
    rounds = pairwise(accumulate(lengths, initial=0))
    order = [(chunk, i) for start, stop in rounds for chunk in range(chunks) for i in range(start, stop)]
    defers = name == "zero_bubble" and pp > 1
    forwards = [Pass(Kind.FORWARD, chunk * pp + rank, i) for chunk, i in order]
    backwards = [Pass(Kind.BACKWARD, (chunks - 1 - chunk) * pp + rank, i) for chunk, i in order]
    # Interleaved 1F1B runs further ahead, so that messages have time to travel; weight passes give that time too.
    ahead = (pp - 1 - rank) * (1 if defers or chunks == 1 else 2) + (chunks - 1) * lengths[0]
    passes = forwards[:ahead]
    for turn in range(len(order) + rank):
        passes += forwards[ahead + turn : ahead + turn + 1] + backwards[turn : turn + 1]
        # Nobody waits for the first stage's gradient, and a whole backward pass overlaps its collectives better.
        if defers and turn >= rank and (owed := backwards[turn - rank]).stage:
            passes.append(Pass(Kind.WEIGHT, owed.stage, owed.micro_batch))
    return passes


def round_lengths(pp: int, chunks: int, micro_batches: int) -> list[int]:
    """Micro batches go through a chunk in rounds, long enough to fill the pipeline. The longer ones come first."""
    rounds = max(micro_batches // pp, 1) if chunks > 1 else micro_batches
    length, longer = divmod(micro_batches, rounds)
    return [length + 1] * longer + [length] * (rounds - longer)


def shortened(pp: int, chunks: int, micro_batches: int, rounds: int = 2) -> int:
    """A count whose schedule has at most `rounds` rounds of each length. Two reach every rank's peak of memory."""
    if chunks == 1:
        return min(micro_batches, rounds * pp)
    kept = [n for _, run in groupby(round_lengths(pp, chunks, micro_batches)) for n in islice(run, rounds)]
    return sum(kept) if round_lengths(pp, chunks, sum(kept)) == kept else micro_batches


def forward_only(schedule: Schedule) -> Schedule:
    return [[step for step in passes if step.kind == Kind.FORWARD] for passes in schedule]


def deferring_stages(passes: Sequence[Pass]) -> set[int]:
    return {stage for kind, stage, _ in passes if kind == Kind.WEIGHT}


def most_in_flight(passes: Sequence[Pass]) -> int:
    """The most forward passes whose gradients are unfinished at once."""
    deferring = deferring_stages(passes)
    return max(accumulate((1, 0 if stage in deferring else -1, -1)[kind] for kind, stage, _ in passes))
