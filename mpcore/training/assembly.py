"""From a config to this rank's part of the model: the layout, then ranks, kernels and compilation, then shards."""

import os
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.utils.deterministic

from mpcore import planner
from mpcore.config import Config
from mpcore.kernels import Kernels
from mpcore.models import DTYPES, GPT
from mpcore.optimizer import DistributedOptimizer
from mpcore.parallel import ParallelState
from mpcore.parallel.state import join_job
from mpcore.planner.report import choice
from mpcore.training.hardware import weakest_device
from mpcore.training.watchdog import Heartbeat


class Parallelized(NamedTuple):
    config: Config
    """With the layout filled in, `train.micro_batch_size` included."""
    model: GPT
    optimizer: DistributedOptimizer


def parallelize(config: Config, *, initialize: bool = True, heartbeat: Heartbeat | None = None) -> Parallelized:
    """Builds this rank's shards, compiled as the config says. Every rank must call it.

    With `parallel: auto` it first plans for the job's ranks and memory, and prints the choice.
    Pass `initialize=False` where a checkpoint will fill the weights.
    """
    config, model = place_model(config, initialize, heartbeat or Heartbeat(), training=True)
    return Parallelized(config, model, create_optimizer(config, model))


def place_model(config: Config, initialize: bool, heartbeat: Heartbeat, training: bool) -> tuple[Config, GPT]:
    config = settle_layout(config, heartbeat, training)
    state = create_state(config, heartbeat)
    model = create_model(config, state, select_kernels(config, state.device), initialize)
    model.register_forward_hook(heartbeat.beat)
    return config, model


def settle_layout(config: Config, heartbeat: Heartbeat, training: bool = True) -> Config:
    """All ranks plan from the same numbers, so they choose alike, or all refuse."""
    if not config.parallel.auto:
        return config
    with heartbeat.watched():
        device = weakest_device(join_job(timeout_s=_timeout_s(config, heartbeat)))
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    (plan,) = planner.plan(config, world_size, device, count=1, training=training)
    if rank == 0:
        print(choice(plan), flush=True)
    return plan.config


def create_state(config: Config, heartbeat: Heartbeat, device: torch.device | None = None) -> ParallelState:
    with heartbeat.watched():  # a network that is set up wrongly hangs here
        return ParallelState.create(**dict(config.parallel), device=device, timeout_s=_timeout_s(config, heartbeat))


def select_kernels(config: Config, device: torch.device) -> Kernels:
    train = config.train
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return Kernels.select(device, compiles(config, device), precision=train.precision, backend=train.backend)


def create_model(config: Config, state: ParallelState, kernels: Kernels, initialize: bool) -> GPT:
    train = config.train
    return GPT(
        config.model,
        state,
        dtype=DTYPES[train.precision],
        seed=train.seed,
        seq_length=train.seq_length,
        recompute=train.recompute,
        kernels=kernels,
        initialize=initialize,
    )


def create_optimizer(config: Config, model: GPT, bucket_size: int | None = None) -> DistributedOptimizer:
    return DistributedOptimizer(
        model, model.state, config.optimizer, kernels=model.kernels, overlap_gather=True, bucket_size=bucket_size
    )


def compiles(config: Config, device: torch.device) -> bool:
    return device.type == "cuda" if config.train.compile == "auto" else config.train.compile


def _timeout_s(config: Config, heartbeat: Heartbeat) -> float:
    return heartbeat.collective_timeout_s or config.train.timeout_s
