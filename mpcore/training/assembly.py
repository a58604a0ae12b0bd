"""From a config to this rank's part of the model: ranks, then kernels and compilation, then shards."""

import os

import torch
import torch.utils.deterministic

from mpcore.config import Config
from mpcore.kernels import Kernels
from mpcore.models import DTYPES, GPT
from mpcore.parallel import ParallelState
from mpcore.training.watchdog import Heartbeat


def build_model(config: Config, initialize: bool, heartbeat: Heartbeat) -> GPT:
    """Every rank must call this."""
    layout, train = config.parallel, config.train
    with heartbeat.watched():  # a network that is set up wrongly hangs here
        state = ParallelState.create(
            layout.tp,
            layout.pp,
            virtual_stages=layout.virtual_stages,
            sequence_parallel=layout.sequence_parallel,
            timeout_s=heartbeat.collective_timeout_s or train.timeout_s,
        )
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    model = GPT(
        config.model,
        state,
        dtype=DTYPES[train.precision],
        seed=train.seed,
        seq_length=train.seq_length,
        recompute=train.recompute,
        kernels=Kernels.select(state.device, compiles(config, state.device)),
        initialize=initialize,
    )
    model.register_forward_hook(heartbeat.beat)
    return model


def compiles(config: Config, device: torch.device) -> bool:
    return device.type == "cuda" if config.train.compile == "auto" else config.train.compile
