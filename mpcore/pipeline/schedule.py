"""A schedule is data: for each pipeline rank, the order of its forward and backward passes."""

from typing import NamedTuple


class Pass(NamedTuple):
    backward: bool
    stage: int
    micro_batch: int

    def source(self, stages: int) -> "Pass | None":
        """The pass whose result this one takes."""
        if not self.backward:
            return self._replace(stage=self.stage - 1) if self.stage else None
        return self._replace(stage=self.stage + 1) if self.stage < stages - 1 else self._replace(backward=False)


Schedule = list[list[Pass]]


def one_f_one_b(pp: int, chunks: int, micro_batches: int) -> Schedule:
    """1F1B, interleaved where each rank has several chunks. Stage s is on rank s % pp."""
    # Micro batches go through a chunk in rounds, long enough to fill the pipeline. A count that does not divide is
    # planned as the next one that does; taking passes out of a schedule cannot make it deadlock.
    rounds = max(micro_batches // pp, 1)
    length = -(-micro_batches // rounds)
    order = [(chunk, r * length + i) for r in range(rounds) for chunk in range(chunks) for i in range(length)]
    schedule = []
    for rank in range(pp):
        forwards = [Pass(False, chunk * pp + rank, i) for chunk, i in order]
        backwards = [Pass(True, (chunks - 1 - chunk) * pp + rank, i) for chunk, i in order]
        later_ranks = pp - 1 - rank
        ahead = min(later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * length, len(order))
        steady = [step for pair in zip(forwards[ahead:], backwards, strict=False) for step in pair]
        passes = forwards[:ahead] + steady + backwards[len(order) - ahead :]
        schedule.append([step for step in passes if step.micro_batch < micro_batches])
    return schedule


def forward_only(schedule: Schedule) -> Schedule:
    return [[step for step in passes if not step.backward] for passes in schedule]


def most_in_flight(passes: list[Pass], sizes: dict[int, float]) -> float:
    """The peak of what a rank keeps for backward, given what one micro batch leaves in each of its stages."""
    held = peak = 0.0
    for step in passes:
        held += -sizes[step.stage] if step.backward else sizes[step.stage]
        peak = max(peak, held)
    return peak
