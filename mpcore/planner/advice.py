"""What to tell a user whose job does not fit."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mpcore.config import Config
from mpcore.planner.devices import GIB, DeviceLike, describe, gibibytes
from mpcore.planner.layout import Candidate, Layout, pins
from mpcore.planner.memory import Memory, fullest
from mpcore.planner.search import best_plans

_MOST_RANKS, _LEAST_LENGTH = 1 << 16, 256
_STEP_DOWN = 0.85  # after a failure, how much of that layout's predicted memory the next may take


def words(settings: Mapping[str, Any]) -> str:
    """As overrides on a command line."""
    return " ".join(f"{key}={'null' if value is None else str(value).lower()}" for key, value in settings.items())


def overrides(run: Candidate) -> str:
    """What to add to its config, to get exactly this layout."""
    given = Layout.of(run.config).overrides
    changed = {key: value for key, value in run.layout.overrides.items() if value != given[key]}
    return words(({"parallel.auto": False} if run.config.parallel.auto else {}) | changed)


def ranks_of(job: Candidate) -> str:
    kind = f"x {job.device.name}" if job.device.is_gpu else "CPU rank(s)"
    return f"{job.world_size:,} {kind} with {gibibytes(job.device.memory * GIB)}" + " each" * (job.world_size > 1)


def breakdown(memory: Memory) -> str:
    state = "weights, gradients and optimizer state" if memory.optimizer else "weights and gradients"
    parts = {
        f"of {state if memory.gradients else 'weights'}": memory.state,
        "of activations": memory.activations,
        "of buffers": memory.buffers,
        "of optimizer state on the host": memory.offloaded,
    }
    return ", ".join(f"{gibibytes(size)} {name}" for name, size in parts.items() if size)


def remedies(job: Candidate, pinned: Mapping[str, Any]) -> str:
    return "\n  ".join(["What would work:", *_remedies(job, pinned)])


def _remedies(job: Candidate, pinned: Mapping[str, Any]) -> Iterator[str]:
    if pinned and (plans := best_plans(job, {})):
        yield f"on these ranks, {overrides(plans[0].run)}"
        return
    # What follows is for a free choice of layout. `parallel=auto` replaces that section, but no other.
    kept = (key for key in job.layout.overrides if key.partition(".")[2] in pins(job.config))
    auto = words({"parallel": "auto"} | {key: None for key in kept if not key.startswith("parallel.")})
    length = job.config.train.seq_length
    while (length := length // 2) >= _LEAST_LENGTH:
        train = job.config.train.model_copy(update={"seq_length": length})
        if best_plans(replace(job, config=job.config.model_copy(update={"train": train})), {}):
            yield f"train.seq_length={length} {auto}, which changes what is trained"
            break
    if job.device.is_gpu:
        roomy = replace(job, device=job.device.model_copy(update={"host_memory": 1 << 20}))
        if plans := best_plans(roomy, {}):
            offloaded = gibibytes(plans[0].memory.offloaded)
            yield f"more host memory, for {offloaded} of offloaded state for each GPU, with {auto}"
    device = job.device if job.device.is_gpu else describe("h100", 1)
    for ranks in (1 << n for n in range(job.world_size.bit_length() * job.device.is_gpu, _MOST_RANKS.bit_length())):
        larger = replace(job, world_size=ranks, device=device.model_copy(update={"per_host": max(device.per_host, 8)}))
        if best_plans(larger, {}):
            yield f"{ranks_of(larger)}, with {auto}; `mpcore plan` shows the layouts"
            break
    yield "a smaller model, such as `mpcore train --config gpt_tiny`"


def advice_after_out_of_memory(config: Config, world_size: int, device: DeviceLike) -> str:
    """`config` is the one that ran. The advice needs clearly less memory, since the prediction has just been wrong."""
    job = Candidate.of(config, world_size, device)
    if config.parallel.auto and (plans := best_plans(job, pins(config))):
        job = plans[0].run
    memory = fullest(job)
    predicted = f"This layout was predicted to need {gibibytes(memory.total)} a rank: {breakdown(memory)}."
    if memory.total < job.device.memory * GIB / 2:
        predicted += " That is far less than the device has, so see whether another program is using it."
    if plans := best_plans(job, {}, most_bytes=_STEP_DOWN * memory.total):
        return f"{predicted} This needs {gibibytes(plans[0].memory.total)}: {overrides(plans[0].run)}"
    return f"{predicted} No layout of these ranks needs much less: use more ranks, or a smaller train.seq_length."
