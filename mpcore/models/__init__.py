"""The GPT."""

from mpcore.models.context import DTYPES
from mpcore.models.gpt import GPT

__all__ = ["DTYPES", "GPT"]
