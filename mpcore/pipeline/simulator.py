"""Times a schedule, which proves it free of deadlock, and derives from those times the order of its messages."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from mpcore.config.layout import ScheduleName
from mpcore.pipeline.schedule import Kind, Pass, Schedule, deferring_stages, make_schedule, shortened


class Cost(NamedTuple):
    """The times of one micro batch in one stage."""

    forward: float = 1
    input_gradient: float = 1
    weight_gradient: float = 1


class Exchange(NamedTuple):
    """Messages posted together. Each is named by the pass that takes it."""

    sends: list[Pass]
    receives: list[Pass]


Timeline = list[list[tuple[float, float]]]
"""The start and the end of each pass, laid out like the schedule."""


def simulate(schedule: Schedule, costs: Sequence[Cost], latency: float = 0) -> Timeline:
    """When each pass runs, given each stage's costs and the time that a message takes beside the computation."""
    pp, last = len(schedule), len(costs) - 1
    deferring = set().union(*map(deferring_stages, schedule))
    times = [(f, b if stage in deferring else b + w, w) for stage, (f, b, w) in enumerate(costs)]
    # By stage and kind, when each micro batch's input is there. The planner spends its time in this loop.
    ready: list[list[dict[int, float]]] = [[{}, {}, {}] for _ in costs]
    ready[0][Kind.FORWARD] = defaultdict(float)
    timeline: Timeline = [[] for _ in schedule]
    forward, backward = Kind.FORWARD, Kind.BACKWARD
    runnable = set(range(pp))
    while runnable:
        rank = runnable.pop()
        passes, spans = schedule[rank], timeline[rank]
        clock = spans[-1][1] if spans else 0.0
        for index in range(len(spans), len(passes)):
            kind, stage, micro_batch = passes[index]
            try:
                start = max(clock, ready[stage][kind][micro_batch])
            except KeyError:
                break
            clock = start + times[stage][kind]
            spans.append((start, clock))
            if kind is forward and stage < last:
                ready[stage + 1][forward][micro_batch] = clock + latency
                runnable.add((rank + 1) % pp)
            elif kind is forward:
                ready[stage][backward][micro_batch] = clock
            elif kind is backward:
                ready[stage][Kind.WEIGHT][micro_batch] = clock
                if stage:
                    ready[stage - 1][backward][micro_batch] = clock + latency
                    runnable.add((rank - 1) % pp)
    if stuck := [passes[len(spans)] for passes, spans in zip(schedule, timeline, strict=True) if passes[len(spans) :]]:
        raise ValueError(f"the schedule deadlocks: ranks wait to run {stuck}")
    return timeline


def duration(timeline: Timeline) -> float:
    return max(spans[-1][1] for spans in timeline)


_kept_schedule = lru_cache(maxsize=64)(make_schedule)


def step_time(name: ScheduleName, pp: int, micro_batches: int, costs: Sequence[Cost], latency: float = 0) -> float:
    """A schedule's duration, in a time that does not grow with the micro batches: its steady state is extrapolated."""
    chunks = len(costs) // pp

    def simulated(count: int) -> float:
        return duration(simulate(_kept_schedule(name, pp, chunks, count), costs, latency))

    few, more = (shortened(pp, chunks, micro_batches, rounds) for rounds in (2, 3))
    if few + more >= micro_batches or few == more:
        return simulated(micro_batches)
    time = simulated(more)
    busiest = max(sum(map(sum, costs[rank::pp])) for rank in range(pp))
    return time + (micro_batches - more) * max(busiest, (time - simulated(few)) / (more - few))


def program(schedule: Schedule, stages: int, rank: int) -> list[Pass | Exchange]:
    """One rank's passes, with its sends and receives between them.

    NCCL runs a communicator's operations in order, and a send may block until its receive runs. So both ends post a
    message at the simulated time when it is ready. All ranks then follow one global order, in which the earliest
    unfinished message is first in line at both ends: there is no deadlock, whatever the real times are.
    """
    # Typical times, with room for messages. With equal ones most receives would be posted together with a send, and
    # so only after the pass that they should overlap.
    pp, timeline = len(schedule), simulate(schedule, [Cost(1, 1.25, 0.75)] * stages, latency=0.25)
    exchanges: dict[float, Exchange] = defaultdict(lambda: Exchange([], []))
    for sender in sorted({(rank - 1) % pp, rank, (rank + 1) % pp}):
        for step, (_, end) in zip(schedule[sender], timeline[sender], strict=True):
            taker = step._replace(stage=step.stage + (1 if step.kind == Kind.FORWARD else -1))
            if step.kind != Kind.WEIGHT and 0 <= taker.stage < stages:
                if sender == rank:
                    exchanges[end].sends.append(taker)
                if taker.stage % pp == rank:
                    exchanges[end].receives.append(taker)
    # A message that arrives during a pass is posted before it, so that the two overlap.
    timed: list[tuple[float, int, Pass | Exchange]] = [
        (end, 1, step) for step, (_, end) in zip(schedule[rank], timeline[rank], strict=True)
    ]
    timed += [(time, 2 if exchange.sends else 0, exchange) for time, exchange in exchanges.items()]
    return [action for *_, action in sorted(timed, key=lambda entry: entry[:2])]
