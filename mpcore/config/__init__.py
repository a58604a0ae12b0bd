"""Typed settings. Nothing here imports torch, so a mistake is reported at once."""

from mpcore.config.files import read_settings, write_config
from mpcore.config.layout import ParallelConfig
from mpcore.config.model import ModelConfig, MoEConfig, RopeScaling
from mpcore.config.run import CheckpointConfig, Config, DataConfig, MonitorConfig, OptimizerConfig, TrainConfig

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "MoEConfig",
    "ModelConfig",
    "MonitorConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "RopeScaling",
    "TrainConfig",
    "read_settings",
    "write_config",
]
