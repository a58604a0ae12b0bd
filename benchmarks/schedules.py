"""Idle time and memory of the pipeline schedules, with equal times and at the 8B model's costs. It needs no GPU.

Times come from the simulator, with the planner's costs for an H100. Bytes come from a dry run of the GPU's kernels.
"""

import argparse
from itertools import product
from pathlib import Path

from mpcore import load_config
from mpcore.diagnostics.tracing import trace
from mpcore.pipeline.schedule import make_schedule, most_in_flight
from mpcore.pipeline.simulator import Cost, duration, simulate
from mpcore.planner.layout import Candidate
from mpcore.planner.timing import Clock

CONFIG = Path(__file__).parents[1] / "configs/gpt_8b_gqa.yaml"
CASES = list(product([4, 8], [1, 2], ["1f1b", "zero_bubble"]))


def equal_times(micro_batches: int) -> None:
    print("| PP | Virtual stages | Schedule | Idle, in a rank's forward passes | Micro batches on a rank |")
    print("|---|---|---|---|---|")
    for pp, chunks, name in CASES:
        schedule, stages = make_schedule(name, pp, chunks, micro_batches), pp * chunks
        idle = duration(simulate(schedule, [Cost()] * stages)) / chunks - 3 * micro_batches
        held = max(map(most_in_flight, schedule)) / chunks
        print(f"| {pp} | {chunks} | `{name}` | {idle:g} | {held:g} |")


def real_costs(micro_batches: int, overrides: list[str]) -> None:
    print("| PP | Virtual stages | Schedule | Step, s | Busiest rank idle | Activations on the fullest rank, GiB |")
    print("|---|---|---|---|---|---|")
    for pp, chunks, name in CASES:
        layout = f"parallel={{auto: false, pp: {pp}, virtual_stages: {chunks}, schedule: {name}}}"
        config = load_config(CONFIG, [layout, f"train.global_batch_size={micro_batches}", *overrides])
        world_size = config.parallel.least_ranks
        clock = Clock(Candidate.of(config, world_size, "h100"))
        timeline = simulate(make_schedule(name, pp, chunks, micro_batches), clock.stages, clock.message)
        step, busy = duration(timeline), max(sum(end - start for start, end in spans) for spans in timeline)
        ranks = [trace(config, world_size, rank, gpu_kernels=True) for rank in range(pp)]
        held = max(rank.peak_bytes - rank.state_bytes for rank in ranks) / 2**30
        print(f"| {pp} | {chunks} | `{name}` | {step:.2f} | {1 - busy / step:.1%} | {held:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batches", type=int, default=32)
    parser.add_argument("overrides", nargs="*", help="such as train.recompute=full")
    arguments = parser.parse_args()
    equal_times(arguments.micro_batches)
    print()
    real_costs(arguments.micro_batches, arguments.overrides)
