"""The GPT."""

from mpcore.models.gpt import GPT

__all__ = ["GPT"]
