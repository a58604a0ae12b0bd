"""Running a batch through the model's stages, a micro batch at a time."""

from mpcore.pipeline.step import forward_backward

__all__ = ["forward_backward"]
