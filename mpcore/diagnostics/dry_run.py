"""`mpcore train --dry-run`: what a job of any size would hold and send."""

from importlib.util import find_spec

import torch
from rich.console import Console
from rich.table import Table

from mpcore.config import Config
from mpcore.diagnostics.target import USUAL_DEVICE, layout_in_words, target_device
from mpcore.diagnostics.tracing import Trace, trace
from mpcore.errors import JobError
from mpcore.planner import check_fits, gibibytes, resolve
from mpcore.planner.devices import GIB
from mpcore.planner.layout import Candidate
from mpcore.planner.memory import fullest


def dry_run(config: Config, world_size: int | None = None, device: str | None = None) -> list[Trace]:
    """Traces and prints one rank of each pipeline stage. `device` is as for `mpcore plan`."""
    gpus = torch.cuda.device_count()
    world_size = world_size or gpus or config.parallel.least_ranks
    target, planned = target_device(device, world_size), config.parallel.auto
    gpu_kernels = bool(device or gpus) and target.is_gpu and find_spec("triton") is not None
    config = resolve(config, world_size, target)
    print(f"Dry run of {layout_in_words(config, world_size, target, planned)}", flush=True)

    traces = [trace(config, world_size, pp_rank, gpu_kernels) for pp_rank in range(config.parallel.pp)]
    console = Console(markup=False, highlight=False, width=120)
    console.print("", _memory_table(traces), "", *([_traffic_table(traces), ""] if world_size > 1 else []), sep="\n")
    print(*_notes(config, traces, gpu_kernels), sep="\n")

    peak, room = max(rank.peak_bytes for rank in traces), target.memory * GIB
    predicted = gibibytes(fullest(Candidate.of(config, world_size, target)).total)
    print(f"For {target.name}, with {gibibytes(room)} a rank, the planner predicts a peak of {predicted}.")
    # The CPU path keeps more than a GPU does, so it cannot tell that a GPU is too small.
    if peak > room and gpu_kernels == target.is_gpu:
        raise JobError(f"the traced peak of {gibibytes(peak)} does not fit; `mpcore plan` finds layouts that do")
    if device or gpus:
        check_fits(config, world_size, target)  # as the trainer will
    return traces


def _table(*headings: str) -> Table:
    table = Table(*headings, box=None, pad_edge=False)
    for column in table.columns:
        column.justify = "left" if column.header in ("Collective", "Axis") else "right"
    return table


def _memory_table(traces: list[Trace]) -> Table:
    table = _table("PP rank", "Layers", "Peak memory", "Between steps", "On the host", "Micro batches traced")
    for pp_rank, rank in enumerate(traces):
        sizes = map(gibibytes, (rank.peak_bytes, rank.state_bytes, rank.host_bytes))
        table.add_row(str(pp_rank), str(rank.layers), *sizes, f"{rank.traced_micro_batches} of {rank.micro_batches}")
    return table


def _traffic_table(traces: list[Trace]) -> Table:
    table = _table("PP rank", "Collective", "Axis", "Calls a step", "Bytes a step")
    for pp_rank, rank in enumerate(traces):
        for (kind, axis), (calls, size) in rank.traffic.items():
            table.add_row(str(pp_rank), kind, axis, f"{calls:,}", f"{size:,}")
    return table


def _notes(config: Config, traces: list[Trace], gpu_kernels: bool) -> list[str]:
    notes = {
        "Traced the GPU's kernels on fake CPU tensors. CUDA's context, NCCL's buffers and the allocator's slack come "
        "on top.": gpu_kernels,
        "Traced the CPU path, which keeps more for backward than a GPU's fused kernels. With Triton installed, "
        f"--device {USUAL_DEVICE} traces those.": not gpu_kernels,
        "The traced micro batches reach the peak; the collectives of the others are scaled from the last ones.": any(
            rank.traced_micro_batches < rank.micro_batches for rank in traces
        ),
        "It assumes balanced routing: a rank whose experts get more tokens needs more memory.": config.model.moe,
        f"It traced the native kernels, not those of {config.train.backend}.": config.train.backend != "native",
    }
    return [note for note, applies in notes.items() if applies]
