"""A simulated schedule as text."""

from bisect import bisect_right
from collections.abc import Sequence

from mpcore.pipeline.schedule import Kind, Schedule
from mpcore.pipeline.simulator import Cost, duration, simulate

_LETTERS = {Kind.FORWARD: "F", Kind.BACKWARD: "B", Kind.WEIGHT: "W"}
_WIDTH, _MOST_RANKS = 100, 16


def picture(schedule: Schedule, costs: Sequence[Cost], latency: float = 0) -> str:
    """A line for each rank, and a legend. A long step shows its start and its end."""
    timeline = simulate(schedule, costs, latency)
    pp, total = len(schedule), duration(timeline)
    label = len(f"rank {pp - 1} ")
    room = _WIDTH - label
    # A column is as short as a typical forward pass, unless the pipeline's filling would then take half the picture.
    unit = max(sorted(cost.forward for cost in costs)[len(costs) // 2], min(total, sum(map(sum, costs))) / (room / 2))
    count = round(total / unit)
    columns = range(count) if count <= room else [*range(room // 2 - 2), None, *range(count - room // 2 + 1, count)]

    def line(rank: int) -> str:
        starts = [start for start, _ in timeline[rank]]

        def letter(time: float) -> str:
            index = bisect_right(starts, time) - 1
            if index < 0 or timeline[rank][index][1] <= time:
                return "."
            kind, _, micro_batch = schedule[rank][index]
            return _LETTERS[kind].lower() if micro_batch % 2 else _LETTERS[kind]

        cells = (" ~ " if column is None else letter((column + 0.5) * unit) for column in columns)
        return f"rank {rank} ".ljust(label) + "".join(cells)

    shown = min(pp, _MOST_RANKS)
    ranks = [index * (pp - 1) // max(shown - 1, 1) for index in range(shown)]
    busy = sum(end - start for spans in timeline for start, end in spans)
    legend = f"F forward, B backward, W weight gradients, . idle ({1 - busy / (pp * total):.0%})"
    return "\n".join([*map(line, ranks), f"{legend}; odd micro batches in lower case"])
