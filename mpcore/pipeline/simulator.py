"""Times a schedule, which proves it free of deadlock, and derives from those times the order of its messages."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from mpcore.pipeline.schedule import Pass, Schedule


class Span(NamedTuple):
    start: float
    end: float


class Exchange(NamedTuple):
    """Messages posted together. Each is named by the pass that takes it."""

    sends: list[Pass]
    receives: list[Pass]


def usual_cost(step: Pass) -> float:
    return 2 if step.backward else 1


def simulate(schedule: Schedule, stages: int, cost: Callable[[Pass], float] = usual_cost) -> dict[Pass, Span]:
    """When each pass runs, if messages take no time."""
    spans: dict[Pass, Span] = {}
    done, clocks = [0] * len(schedule), [0.0] * len(schedule)
    blocked: dict[Pass, int] = {}
    runnable = list(range(len(schedule)))
    while runnable:
        rank = runnable.pop()
        while done[rank] < len(schedule[rank]):
            step = schedule[rank][done[rank]]
            source = step.source(stages)
            if source and source not in spans:
                blocked[source] = rank
                break
            start = max(clocks[rank], spans[source].end if source else 0)
            clocks[rank] = start + cost(step)
            spans[step] = Span(start, clocks[rank])
            done[rank] += 1
            if step in blocked:
                runnable.append(blocked.pop(step))
    if blocked:
        raise ValueError(f"the schedule deadlocks: ranks wait for {sorted(blocked)}")
    return spans


def program(schedule: Schedule, stages: int, rank: int) -> list[Pass | Exchange]:
    """One rank's passes, with its sends and receives between them.

    NCCL runs a communicator's operations in order, and a send may block until its receive runs. So both ends post a
    message at the simulated time when it is ready. All ranks then follow one global order, in which the earliest
    unfinished message is first in line at both ends: there is no deadlock, whatever the real times are.
    """
    spans, ranks = simulate(schedule, stages), len(schedule)
    exchanges: dict[float, Exchange] = defaultdict(lambda: Exchange([], []))
    for step in spans:
        source = step.source(stages)
        if source and source.stage != step.stage:
            if source.stage % ranks == rank:
                exchanges[spans[source].end].sends.append(step)
            if step.stage % ranks == rank:
                exchanges[spans[source].end].receives.append(step)
    # A message that arrives during a pass is posted before it, so that the two overlap.
    timed: list[tuple[float, int, Pass | Exchange]] = [(spans[step].end, 1, step) for step in schedule[rank]]
    timed += [(time, 2 if exchange.sends else 0, exchange) for time, exchange in exchanges.items()]
    return [action for *_, action in sorted(timed, key=lambda entry: entry[:2])]
