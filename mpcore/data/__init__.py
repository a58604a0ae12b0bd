"""From raw text to batches of token ids. Nothing here imports torch, so data can be checked before ranks start."""

from mpcore.data.blend import Blend, SourcePlan
from mpcore.data.indexed import DEMO
from mpcore.data.loader import Batch, Loader
from mpcore.data.provenance import resolve_tokenizer
from mpcore.data.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "DEMO",
    "Batch",
    "Blend",
    "Loader",
    "SourcePlan",
    "Tokenizer",
    "load_tokenizer",
    "resolve_tokenizer",
]
