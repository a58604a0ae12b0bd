"""The fastest layouts that fit, by a best-first search: each refinement costs more and gives a tighter bound."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count, islice, product
from typing import Any, NamedTuple

from mpcore.config import Config
from mpcore.config.layout import divisors
from mpcore.planner.activations import Activations
from mpcore.planner.devices import GIB
from mpcore.planner.layout import Candidate, Layout
from mpcore.planner.memory import Memory, fits, fullest, rank_memory
from mpcore.planner.parameters import sizes
from mpcore.planner.timing import Clock

_MOST_MICRO_BATCH_TOKENS = 1 << 16  # more gains nothing
_WORTH_OFFLOADING = 1.05  # it takes host memory that checkpoints need, so a smaller gain does not pay
_VIRTUAL_STAGES = (1, 2, 3, 4, 6, 8)

_Bounded = Iterator[tuple[float, Candidate]]


class Plan(NamedTuple):
    run: Candidate
    step_time_s: float
    memory: Memory
    """Of the fullest rank."""

    @property
    def config(self) -> Config:
        return self.run.layout.applied_to(self.run.config)

    @property
    def mfu(self) -> float:
        run, train = self.run, self.run.config.train
        flops = train.global_batch_size * train.seq_length * run.model.flops_per_token(train.seq_length)
        return flops / self.step_time_s / run.world_size / (run.device.tflops * 1e12)


def best_plans(job: Candidate, pinned: Mapping[str, Any], most: int = 1, most_bytes: float = math.inf) -> list[Plan]:
    search = _Search(job, pinned, most_bytes)
    plans = list(islice(search.plans(spare_cp=False), most)) or list(islice(search.plans(spare_cp=True), most))
    plans.sort(key=lambda plan: plan.step_time_s)  # sharding can be a little faster than the plain storage's bound
    if plans and plans[0].run.layout.offload and "offload" not in pinned:
        on_device = best_plans(job, {**pinned, "offload": False}, most, most_bytes)
        if on_device and on_device[0].step_time_s <= _WORTH_OFFLOADING * plans[0].step_time_s:
            return on_device
    return plans


class _Search:
    def __init__(self, job: Candidate, pinned: Mapping[str, Any], most_bytes: float) -> None:
        self._job, self._pinned, self._most_bytes = job, pinned, min(most_bytes, job.device.memory * GIB)

    def plans(self, spare_cp: bool) -> Iterator[Plan]:
        """The best for each TP, PP, CP and EP, fastest first. CP ranks beyond the heads are spare in attention."""
        refinements = (self._batchings, self._schedules, self._storages, self._simulated)
        order = count()  # ties go to the earlier, which is the simpler
        heap = [(bound, next(order), 0, grid) for bound, grid in self._grids(spare_cp)]
        heapq.heapify(heap)
        done = set()
        while heap:
            time, _, depth, run = heapq.heappop(heap)
            if run.layout[:4] in done:
                continue
            if depth < len(refinements):
                for bound, refined in refinements[depth](run):
                    heapq.heappush(heap, (bound, next(order), depth + 1, refined))
            else:
                done.add(run.layout[:4])
                yield Plan(run, time, fullest(run))

    def _choices(self, key: str, free: Iterable[Any]) -> list[Any]:
        return [self._pinned[key]] if key in self._pinned else list(free)

    def _grids(self, spare_cp: bool) -> _Bounded:
        """Until `_storages`, the state is stored the plain way, which is the fastest."""
        job, model = self._job, self._job.model
        factors, experts = divisors(job.world_size), model.moe.num_experts if model.moe else 1
        for pp, cp, ep, tp in product(
            self._choices("pp", (n for n in factors if n <= model.num_layers + 2)),  # each table may have a rank
            self._choices("cp", factors),
            self._choices("ep", (n for n in factors if experts % n == 0)),
            self._choices("tp", (n for n in model.tensor_parallel_sizes() if n in factors)),
        ):
            if job.world_size % (tp * pp * cp) or spare_cp != (tp * cp > model.num_attention_heads):
                continue
            layout = Layout(tp, pp, cp, ep, sequence_parallel=self._pinned.get("sequence_parallel", True))
            stored = layout._replace(shard_group_size=self._pinned.get("shard_group_size"))
            if job.world_size % stored.parallel.least_ranks == 0:
                grid = replace(job, layout=layout)
                yield Clock(grid).least_products(), grid

    def _micro_batches(self, grid: Candidate) -> list[int]:
        """Powers of two, and small sizes that need no filler rows."""
        train = grid.config.train
        rows = -(-train.global_batch_size // grid.dp)
        most = max(_MOST_MICRO_BATCH_TOKENS * grid.layout.cp // train.seq_length, 1)
        sizes = {n for n in divisors(rows) if n <= min(most, 8)} | {min(1 << n, rows) for n in range(most.bit_length())}
        return self._choices("micro_batch_size", sorted(sizes))

    def _batchings(self, grid: Candidate) -> _Bounded:
        for recompute in self._choices("recompute", ("none", "selective", "full") if grid.training else ("none",)):
            for size in self._micro_batches(grid):
                run = grid.changed(micro_batch_size=size, recompute=recompute)
                if self._least_bytes(run) > self._most_bytes:
                    break
                clock = Clock(run.changed(virtual_stages=self._chunks(run)[-1]))
                yield clock.least_step(any_schedule=True), run

    def _chunks(self, run: Candidate) -> list[int]:
        most = -(-run.model.num_layers // run.layout.pp) if run.layout.pp > 1 and run.training else 1
        return self._choices("virtual_stages", sorted({min(n, most) for n in _VIRTUAL_STAGES}))

    def _least_bytes(self, run: Candidate) -> float:
        """Whatever the schedule and the storage: the first rank holds a micro batch for each rank of the pipeline."""
        layers, pp, held = run.model.num_layers, run.layout.pp, sizes(run)
        each = run.width + run.training * (4 if self._may_offload else 16 - run.width)
        state = each * layers * (held.dense + held.experts * run.layout.ep) / pp / run.data
        return state + run.training * layers // pp * min(pp, run.batching[0]) * Activations(run).kept_by_layer

    @property
    def _may_offload(self) -> bool:
        return self._pinned.get("offload", self._job.device.is_gpu and self._job.training)

    def _schedules(self, run: Candidate) -> _Bounded:
        piped = run.layout.pp > 1 and run.training
        names = self._choices("schedule", ("1f1b", "zero_bubble") if piped else ("1f1b",))
        runs = [run.changed(schedule=name, virtual_stages=chunks) for name in names for chunks in self._chunks(run)]
        if any(self._storages(runs[0])):  # the first needs the least memory
            yield from ((Clock(scheduled).least_step(), scheduled) for scheduled in runs)

    def _storages(self, run: Candidate) -> _Bounded:
        """Sharding is tried only where whole parameters do not fit, and offload only where it is needed."""
        activations, peaks = Activations(run), dict[int, int]()

        def fitting(stored: Candidate) -> bool:
            for rank in sorted(range(run.layout.pp), key=lambda rank: 0 < rank < run.layout.pp - 1):
                peak = peaks[rank] = peaks.get(rank) or activations.peak(rank)
                memory = rank_memory(stored, rank, peak)
                if memory.total > self._most_bytes or not fits(stored, memory):
                    return False
            return True

        near = max(run.device.per_host // run.layout.tp, 1)
        smaller = [n for n in (near * 64, near * 8, near) if 1 < n < run.data and run.data % n == 0]
        for shard in self._choices("shard_parameters", (False, True) if run.data > 1 else (False,)):
            enough = False
            for offload in self._choices("offload", sorted({False, self._may_offload})):
                found = False
                for group in self._choices("shard_group_size", [None, *smaller] if shard else [None]):
                    stored = run.changed(shard_parameters=shard, shard_group_size=group, offload=offload)
                    if not fitting(stored):
                        break
                    found = True
                    yield Clock(stored).least_step(), stored
                if found:
                    enough = not offload
                    break
            if enough:
                return

    def _simulated(self, run: Candidate) -> _Bounded:
        yield Clock(run).step(), run
