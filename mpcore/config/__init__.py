"""Typed settings. Nothing here imports torch, so a mistake is reported at once."""

from mpcore.config.files import read_settings, write_config
from mpcore.config.model import ModelConfig, RopeScaling
from mpcore.config.run import CheckpointConfig, Config, DataConfig, OptimizerConfig, ParallelConfig, TrainConfig

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "ModelConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "RopeScaling",
    "TrainConfig",
    "read_settings",
    "write_config",
]
