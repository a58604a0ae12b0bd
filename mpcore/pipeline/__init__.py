"""Running a batch through the model's stages, a micro batch at a time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpcore.pipeline.step import forward_backward

__all__ = ["forward_backward"]


def __getattr__(name: str) -> Any:
    """Schedules, their simulator and their picture need no torch, so the step is imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.step"), name)
