"""Tensor-, pipeline- and data-parallel training of language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpcore.config import Config, ModelConfig, OptimizerConfig
    from mpcore.models import GPT
    from mpcore.optimizer import DistributedOptimizer
    from mpcore.parallel import ColumnParallelLinear, ParallelState, RowParallelLinear, VocabParallelEmbedding
    from mpcore.pipeline import forward_backward
    from mpcore.training.assembly import parallelize
    from mpcore.training.settings import load_config
    from mpcore.training.trainer import Trainer

__all__ = [
    "GPT",
    "ColumnParallelLinear",
    "Config",
    "DistributedOptimizer",
    "ModelConfig",
    "OptimizerConfig",
    "ParallelState",
    "RowParallelLinear",
    "Trainer",
    "VocabParallelEmbedding",
    "forward_backward",
    "load_config",
    "parallelize",
]
_HOMES = (
    "config",
    "training.settings",
    "parallel",
    "models",
    "optimizer",
    "pipeline",
    "training.assembly",
    "training.trainer",
)


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"{__name__}.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
