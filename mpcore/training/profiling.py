"""A profiler trace or a memory snapshot of chosen steps, from the first rank of each pipeline stage."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from mpcore.config import Config
from mpcore.parallel import ParallelState
from mpcore.training.watchdog import Heartbeat

logger = logging.getLogger(__name__)

_Write = Callable[[str], object]
_MEMORY_EVENTS = 1_000_000


@contextmanager
def recorded(
    config: Config, step: int, state: ParallelState, heartbeat: Heartbeat, settle: Callable[[], None]
) -> Iterator[None]:
    """Records the step that runs inside, if the config chooses it. A step that fails is written too.

    `settle` waits for the step's collectives: gloo corrupts the heap if one ends after the profiler that saw it start.
    """
    rank, on_gpu = state.world.rank, state.device.type == "cuda"
    traced, snapshot = step in config.monitor.profile_steps, step in config.monitor.memory_snapshot_steps

    def save(suffix: str, write: _Write) -> None:
        path = Path(config.output_dir, "profiles", f"step_{step:08d}_rank_{rank}.{suffix}")
        try:
            with heartbeat.excused("writing a profile"):
                path.parent.mkdir(parents=True, exist_ok=True)
                write(str(path))
            logger.info("Wrote %s", path)
        except (OSError, RuntimeError) as error:
            logger.warning("Could not write %s: %s", path, error)

    with ExitStack() as stack:
        if rank % (state.world.size // state.pp.size) == 0:
            if snapshot and on_gpu:
                torch.cuda.memory._record_memory_history(max_entries=_MEMORY_EVENTS, stacks="python")
                stack.callback(torch.cuda.memory._record_memory_history, None)
                stack.callback(save, "memory.pickle", torch.cuda.memory._dump_snapshot)
            # The CPU's allocator has no snapshots, so there the trace gets an event for each allocation.
            if (in_trace := snapshot and not on_gpu) or traced:
                profiler = torch.profiler.profile(record_shapes=True, profile_memory=in_trace)
                stack.callback(save, "trace.json", profiler.export_chrome_trace)
                with heartbeat.excused("starting the profiler"):
                    profiler.start()
                stack.callback(heartbeat.excused("ending the profiler")(profiler.stop))
        yield
        if traced or snapshot:
            settle()
