"""What the model itself says of its tensors, and the checks that other tools' settings go through."""

from collections.abc import Mapping
from typing import Any

import torch

from mpcore.config import ModelConfig, ParallelConfig
from mpcore.errors import ConfigError
from mpcore.interop.links import Shape
from mpcore.models import GPT
from mpcore.parallel import ParallelState

MAX_LAYERS = 4096
EMBEDDING, OUTPUT = "embedding.weight", "output.weight"
MOMENTS = ("optimizer.exp_avg.", "optimizer.exp_avg_sq.")
UPDATES = "optimizer.step"


class ArchitectureUnknown(ConfigError):
    """The source does not record its architecture, and none was given."""


def empty_model(config: ModelConfig, layout: ParallelConfig, world_size: int, rank: int, **options: Any) -> GPT:
    """One rank's model, with no memory behind it."""
    state = ParallelState.unconnected(layout, world_size, rank, torch.device("meta"))
    return GPT(config, state, initialize=False, **options)


def weight_shapes(config: ModelConfig) -> dict[str, Shape]:
    if config.num_layers > MAX_LAYERS:
        raise ConfigError(f"{config.num_layers} layers are more than the {MAX_LAYERS} that a stored model may have")
    try:
        shards = empty_model(config, ParallelConfig(), 1, 0).sharded_state_dict()
    except (RuntimeError, TypeError):  # torch's ways of saying that a size overflows
        raise ConfigError("the model's sizes are too large for a tensor") from None
    return {key: shard.global_shape for key, shard in shards.items()}


def refuse_unsupported(settings: Mapping[str, Any], supported: Mapping[str, tuple[Any, ...]]) -> None:
    """Each setting must be absent, null or one of its supported values."""
    refused = [key for key, values in supported.items() if settings.get(key) not in (None, *values)]
    if refused:
        raise ConfigError("mpcore cannot honour " + ", ".join(f"{key}={settings[key]!r}" for key in refused))


def dropout_notes(settings: Mapping[str, Any], *attention_keys: str) -> list[str]:
    return [
        f"{key}={settings[key]} is not applied: mpcore has no dropout on attention weights."
        for key in attention_keys
        if settings.get(key)
    ]
