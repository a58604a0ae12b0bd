"""What the model itself says of its tensors, and the checks that other tools' settings go through."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from mpcore.config import ModelConfig, ParallelConfig
from mpcore.dist_checkpointing.boxes import Shape
from mpcore.errors import ConfigError
from mpcore.models import GPT
from mpcore.parallel import ParallelState
from mpcore.parallel.sharding import Piece, holdings

MAX_LAYERS, MAX_EXPERTS = 4096, 1 << 18
EMBEDDING, OUTPUT = "embedding.weight", "output.weight"


class ArchitectureUnknown(ConfigError):
    """The source does not record its architecture, and none was given."""


def given_architecture(name: str, model: ModelConfig | None) -> ModelConfig:
    if model is None:
        raise ArchitectureUnknown(f"{name} does not record its architecture; give a config with a `model` section")
    return model


def weight_shards(config: ModelConfig, tp: int = 1, rank: int = 0) -> dict[str, Piece]:
    """What one tensor-parallel rank holds, from a model with no memory behind it."""
    state = ParallelState.unconnected(ParallelConfig(tp=tp), tp, rank, torch.device("meta"))
    model = GPT(config, state, initialize=False)
    return {key: piece for holding in holdings(model, state) for key, piece in holding.pieces.items()}


def weight_shapes(config: ModelConfig) -> dict[str, Shape]:
    if config.num_layers > MAX_LAYERS:
        raise ConfigError(f"{config.num_layers} layers are more than the {MAX_LAYERS} that a stored model may have")
    if config.moe and (experts := config.moe.num_experts * config.num_layers) > MAX_EXPERTS:
        raise ConfigError(f"{experts} experts in all are more than the {MAX_EXPERTS} that a stored model may have")
    try:
        pieces = weight_shards(config)
    except (RuntimeError, TypeError):  # torch's ways of saying that a size overflows
        raise ConfigError("the model's sizes are too large for a tensor") from None
    return {key: piece.global_shape for key, piece in pieces.items()}


def split_key(key: str) -> tuple[str, str, str]:
    """A weight's layer (empty outside the layers), its module, and "weight" or "bias"."""
    return re.findall(r"^(?:layers\.(\d+)\.)?(.+)\.(\w+)$", key)[0]


def split_expert(name: str) -> tuple[str, int | None]:
    """The name with `{}` for its expert's number, and that number."""
    found = re.fullmatch(r"(.*\bexperts\.)(\d+)(\..+)", name)
    return (f"{found[1]}{{}}{found[3]}", int(found[2])) if found else (name, None)


def lost_settings(config: ModelConfig, read_back: ModelConfig) -> list[str]:
    """What a format cannot express shows when its settings are read back, so no second list of its limits is kept."""
    ours, theirs = config.weight_settings(), read_back.weight_settings()
    for model in (ours, theirs):
        model["qkv_bias"] |= model["attention_bias"]
        model |= dotted_moe(model.pop("moe"))
    return [f"{key}={value}" for key, value in ours.items() if theirs.get(key) != value]


def dotted_moe(moe: Mapping[str, Any] | None) -> dict[str, Any]:
    return {f"moe.{key}": value for key, value in moe.items()} if moe else {"moe": None}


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
