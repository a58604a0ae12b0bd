"""A source is one stream of tokens: a `.bin/.idx` pair, or the demo."""

import hashlib
import sys
import sysconfig
from pathlib import Path
from typing import Protocol

import numpy as np

from mpcore.data.indexed import DEMO, document_starts, read_token_type
from mpcore.data.tokenizer import Tokenizer
from mpcore.errors import DataError

DEMO_HOLDS_OUT_EVERY = 16
FINGERPRINT_WINDOWS = 32
FINGERPRINT_WINDOW_TOKENS = 2048


class Source(Protocol):
    name: str
    length: int
    fingerprint: str

    def tokens(self) -> np.ndarray: ...

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """The positions in [start, stop) at which a document begins."""


def fingerprint_tokens(tokens: np.ndarray) -> str:
    """Hash the length and evenly spread windows, which is as quick for a terabyte as for a megabyte."""
    digest = hashlib.sha256(str(len(tokens)).encode())
    last_start = max(len(tokens) - FINGERPRINT_WINDOW_TOKENS, 0)
    for start in sorted({last_start * window // (FINGERPRINT_WINDOWS - 1) for window in range(FINGERPRINT_WINDOWS)}):
        digest.update(tokens[start : start + FINGERPRINT_WINDOW_TOKENS].astype("<i8").data)
    return digest.hexdigest()[:16]


class FileSource:
    """Mapped anew for each read, so that neither open files nor resident pages pile up over many sources."""

    def __init__(self, prefix: str) -> None:
        self.name = prefix
        self._path = Path(f"{prefix}.bin")
        try:
            self._stamp = self._read_stamp()
            self._dtype = read_token_type(prefix)
        except OSError as error:
            raise DataError(
                f"Cannot read {error.filename}: {error.strerror}. "
                f"A source is `{DEMO}`, or the prefix of a .bin and an .idx file, which `mpcore preprocess` writes."
            ) from error
        tokens = self.tokens()
        self.length, self.fingerprint = len(tokens), fingerprint_tokens(tokens)

    def tokens(self) -> np.ndarray:
        try:
            stamp = self._read_stamp()
            tokens = np.asarray(np.memmap(self._path, self._dtype, "r"))
        except (OSError, ValueError) as error:
            raise DataError(f"Cannot read {self._path}: {error}") from error
        if stamp != self._stamp and fingerprint_tokens(tokens) != self.fingerprint:
            raise DataError(f"{self._path} was rewritten while the run was reading it.")
        self._stamp = stamp
        return tokens

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        return document_starts(self.name, start, stop)

    def _read_stamp(self) -> tuple[int, int, int]:
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


class DemoSource:
    """The top-level modules of Python's standard library, one document each."""

    name = DEMO

    def __init__(self, tokenizer: Tokenizer, validation: bool) -> None:
        library = Path(sysconfig.get_path("stdlib"))
        modules = sorted(path for path in library.glob("*.py") if path.stem in sys.stdlib_module_names)
        chosen = [path for number, path in enumerate(modules, 1) if (number % DEMO_HOLDS_OUT_EVERY == 0) == validation]
        if not chosen:
            raise DataError(f"The demo reads the source of Python's standard library, and {library} has none.")
        end = np.array([tokenizer.end_of_text], np.int32)
        documents = tokenizer.encode([path.read_text("utf-8") for path in chosen])
        self._tokens = np.concatenate([part for document in documents for part in (document, end)])
        self._starts = np.cumsum([0, *(len(document) + 1 for document in documents)])
        self.length, self.fingerprint = len(self._tokens), fingerprint_tokens(self._tokens)

    def tokens(self) -> np.ndarray:
        return self._tokens

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        return self._starts[(self._starts >= start) & (self._starts < stop)]
