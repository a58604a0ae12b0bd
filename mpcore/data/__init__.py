"""From raw text to batches of token ids. Nothing here imports torch, so data can be checked before ranks start."""

from mpcore.data.blend import Blend, SourcePlan
from mpcore.data.loader import IGNORED_LABEL, Batch, Loader
from mpcore.data.provenance import resolve_tokenizer
from mpcore.data.sources import DEMO
from mpcore.data.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "DEMO",
    "IGNORED_LABEL",
    "Batch",
    "Blend",
    "Loader",
    "SourcePlan",
    "Tokenizer",
    "load_tokenizer",
    "resolve_tokenizer",
]
