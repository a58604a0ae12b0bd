"""A run's config, completed from the stored model that it starts from."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from mpcore.config import Config, ModelConfig, TrainConfig, read_settings
from mpcore.config.files import merge
from mpcore.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from mpcore.interop import StoredModel

_NOT_INHERITED = {"dropout"}  # a choice of each run, not a property of the weights


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Reads and validates a config. `model` takes what it leaves out from `train.init_from` or `train.resume_from`."""
    settings = read_settings(path, overrides)
    train, own = settings.get("train"), settings.get("model") or {}
    if not (isinstance(train, dict) and isinstance(own, dict) and (train.get("init_from") or train.get("resume_from"))):
        return Config.parse(settings)

    # Mistakes are reported before torch is imported and before anything is downloaded.
    Config.check_given(settings)
    stand_in = {"num_layers": 1, "hidden_size": 2, "num_attention_heads": 1, "vocab_size": 1}
    rest = Config.parse(settings | {"model": stand_in, "parallel": None})

    from mpcore.interop import ArchitectureUnknown

    try:
        origin = open_origin(rest.train, rest.checkpoint_dir, None)
    except ArchitectureUnknown:
        return Config.parse(settings)
    assert origin is not None
    inherited = {"model": origin.stored.config.model_dump(exclude=_NOT_INHERITED)}
    return Config.parse(settings | merge(inherited, {"model": own}))


class Origin(NamedTuple):
    stored: "StoredModel"
    resuming: bool
    """Whether the run takes the whole state, or the weights alone."""


def open_origin(train: TrainConfig, checkpoint_dir: str, model: ModelConfig | None) -> Origin | None:
    """Where the weights will come from: the run's own newest checkpoint, else `resume_from`, else `init_from`."""
    from mpcore.dist_checkpointing import find_latest
    from mpcore.interop import open_model

    # Damage is left to the ranks, which set that checkpoint aside and take the one before.
    with suppress(CheckpointError):
        if latest := find_latest(checkpoint_dir):
            stored = open_model(latest)
            list(stored.source.files.values())
            began_from = stored.source.values.get("config", {}).get("train", {}).get("resume_from")
            if train.resume_from not in (None, began_from):
                raise ConfigError(
                    f"train.resume_from cannot apply, since this run has its own checkpoint in {checkpoint_dir}. "
                    "Use a new output_dir (and checkpoint.dir) to roll back or branch, or leave the key out to go on."
                )
            return Origin(stored, resuming=True)
    name = train.resume_from or train.init_from
    return Origin(open_model(name, model), bool(train.resume_from)) if name else None


def check_same_model(config: ModelConfig, stored: ModelConfig, name: str, resuming: bool) -> None:
    """A resumed run must keep its whole function; one that only takes weights may, say, rescale RoPE."""
    ours, theirs = (
        model.settings_without("dropout", "init_std") if resuming else model.weight_settings()
        for model in (config, stored)
    )
    if changes := differences(theirs, ours, "model."):
        advice = "Use another output_dir for a new model." if resuming else "Set model=null to take its architecture."
        raise ConfigError(
            "\n  ".join([f"The config describes another model than {name} holds:", *changes]) + f"\n{advice}"
        )


def differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[str]:
    changes = []
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict) and value.keys() >= old[key].keys():
            changes += differences(old[key], value, f"{prefix}{key}.")
        elif key in old and old[key] != value:
            changes.append(f"{prefix}{key}: {old[key]} -> {value}")
    return changes
