"""From a config to the layouts that fit, to the one that runs, or to a refusal."""

from statistics import mean

from mpcore.config import Config
from mpcore.errors import ConfigError, JobError
from mpcore.planner.advice import breakdown, ranks_of, remedies, words
from mpcore.planner.devices import GIB, DeviceLike, gibibytes
from mpcore.planner.layout import Candidate, Layout, pins
from mpcore.planner.memory import every_rank, rank_memory
from mpcore.planner.search import Plan, best_plans


def plan(config: Config, world_size: int, device: DeviceLike, count: int = 5, training: bool = True) -> list[Plan]:
    """The fastest layouts that fit with a margin and keep every key that the config sets. There is at least one."""
    job, pinned = _job(config, world_size, device, training), pins(config)
    if plans := best_plans(job, pinned, count):
        return plans
    kept = words({key: value for key, value in job.layout.overrides.items() if key.partition(".")[2] in pinned})
    layouts = f"layout with {kept}" if kept else "layout"
    state = rank_memory(Candidate(config, Layout(), 1, job.device, training), 0).state
    need = f"The model's {'state' if training else 'weights'} alone would take {gibibytes(state)}, over all ranks."
    raise JobError(f"No {layouts} fits in the memory of {ranks_of(job)}. {need} {remedies(job, pinned)}")


def resolve(config: Config, world_size: int, device: DeviceLike, training: bool = True) -> Config:
    """With `parallel: auto`, the config under its best layout. Any other is returned as it is."""
    return plan(config, world_size, device, 1, training)[0].config if config.parallel.auto else config


def check_fits(config: Config, world_size: int, device: DeviceLike, training: bool = True) -> None:
    """A layout that the user chose gets no margin: it is refused only if its tensors alone are too large."""
    if config.parallel.auto:
        plan(config, world_size, device, 1, training)
        return
    job = _job(config, world_size, device, training)
    ranks = list(every_rank(job))
    memory = max(ranks, key=lambda rank: rank.total)
    one_pool = not job.device.is_gpu and world_size <= job.device.per_host
    if (mean(rank.total for rank in ranks) if one_pool else memory.total) > job.device.memory * GIB:
        problem = f"needs {gibibytes(memory.total)} of memory on its fullest rank, and has {ranks_of(job)}"
    elif mean(rank.offloaded for rank in ranks) > job.device.host_memory * GIB:
        problem = f"needs more than the {gibibytes(job.device.host_memory * GIB)} of host memory that a rank has"
    else:
        return
    raise JobError(f"This run {problem}. That rank holds {breakdown(memory)}. {remedies(job, job.layout._asdict())}")


def _job(config: Config, world_size: int, device: DeviceLike, training: bool) -> Candidate:
    job = Candidate.of(config, world_size, device, training)
    if config.train.precision == "fp8" and not job.device.fp8:
        raise ConfigError(f"the {job.device.name} cannot multiply in FP8; use train.precision=bf16")
    return job
