"""Weighted sources as one endless stream of samples, and the state that resumes it."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mpcore.data.indexed import DEMO, source_name
from mpcore.data.order import shuffle
from mpcore.data.sources import DemoSource, FileSource, Source
from mpcore.data.tokenizer import ByteTokenizer, Tokenizer
from mpcore.errors import DataError


class SourcePlan(NamedTuple):
    name: str
    tokens: int
    share: float
    epochs: float


class Blend:
    """Reading never moves a blend; only `load_state_dict` does. A loader carries its own copy of `drawn`."""

    def __init__(
        self,
        spec: str | Mapping[str, float],
        *,
        seq_length: int,
        seed: int,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        validation: bool = False,
        document_mask: bool = False,
    ) -> None:
        shares = _shares({spec: 1.0} if isinstance(spec, str) else spec)
        self.seq_length, self.seed, self.vocab_size = seq_length, seed, vocab_size
        self.document_mask = document_mask
        self.shares = np.array(list(shares.values()))
        self.sources: list[Source] = [
            DemoSource(tokenizer or ByteTokenizer(), validation) if name == DEMO else FileSource(name)
            for name in shares
        ]
        for source in self.sources:
            if source.length <= seq_length:
                raise DataError(f"{source.name} has {source.length:,} tokens; one sample needs {seq_length + 1:,}.")
        self._epoch_sizes = np.array([(source.length - 1) // seq_length for source in self.sources])
        digests = (hashlib.sha256(f"{seed} {source.fingerprint}".encode()).digest()[:8] for source in self.sources)
        self._shuffle_keys = np.frombuffer(b"".join(digests), "<u8")
        self.drawn = np.zeros(len(shares), np.int64)  # from each source, since the shares last changed
        self._consumed_before = np.zeros(len(shares), np.int64)  # under earlier shares
        self._absent: dict[str, dict[str, Any]] = {}  # sources that left the blend, and may come back

    @property
    def total_samples(self) -> int:
        """The whole samples in one epoch of every source."""
        return int(self._epoch_sizes.sum())

    @property
    def position(self) -> int:
        """The samples that the whole run has consumed."""
        return sum(entry["consumed"] for entry in self.state_dict()["sources"].values())

    def describe(self, samples: int) -> list[SourcePlan]:
        """Each source, with the epochs that it will have had in all after `samples` more."""
        epochs = (self._consumed_before + self.drawn + self.shares * samples) / self._epoch_sizes
        return [
            SourcePlan(source.name, source.length, float(share), float(planned))
            for source, share, planned in zip(self.sources, self.shares, epochs, strict=True)
        ]

    def read(self, sources: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """The `seq_length + 1` tokens of each sample that `order.interleave` chose."""
        starts = self._first_tokens(sources, earlier)
        samples = np.empty((len(sources), self.seq_length + 1), np.int64)
        for number in set(sources.tolist()):
            rows = sources == number
            samples[rows] = sliding_window_view(self.sources[number].tokens(), self.seq_length + 1)[starts[rows]]
        outside = samples.view(np.uint64) >= self.vocab_size  # the view makes negative ids large
        if outside.any():
            row, column = np.argwhere(outside)[0]
            raise DataError(
                f"{self.sources[sources[row]].name} holds token id {samples[row, column]} at position "
                f"{starts[row] + column}, outside the model's vocabulary of {self.vocab_size} ids."
            )
        return samples

    def document_starts(self, sources: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """For the same samples' first `seq_length` tokens, whether each begins a document."""
        marks = np.zeros((len(sources), self.seq_length), bool)
        for row, number, start in zip(marks, sources, self._first_tokens(sources, earlier).tolist(), strict=True):
            row[self.sources[number].document_starts(start, start + self.seq_length) - start] = True
        return marks

    def _first_tokens(self, sources: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        positions = self._consumed_before[sources] + earlier
        return shuffle(positions, self._epoch_sizes[sources], self._shuffle_keys[sources]) * self.seq_length

    def state_dict(self, drawn: np.ndarray | None = None) -> dict[str, Any]:
        """JSON for where the blend stands, or for where a loader with these counts does."""
        counts = self.drawn if drawn is None else drawn
        columns = zip(self.sources, self.shares.tolist(), self._consumed_before.tolist(), counts.tolist(), strict=True)
        present = {
            source.name: {
                "consumed": before + count,
                "share": share,
                "drawn": count,
                "seed": self.seed,
                "seq_length": self.seq_length,
                "fingerprint": source.fingerprint,
            }
            for source, share, before, count in columns
        }
        return {"sources": present | self._absent}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Let each source go on where it stopped. One that has moved to another path is known by its content."""
        unclaimed = dict(state["sources"])
        by_name = [unclaimed.pop(source.name, None) for source in self.sources]
        entries = [
            entry or _claim_moved(unclaimed, source) for source, entry in zip(self.sources, by_name, strict=True)
        ]
        for source, entry in zip(self.sources, entries, strict=True):
            if entry["consumed"]:
                self._check_unchanged(source, entry)
        same_shares = [entry["share"] for entry in entries] == self.shares.tolist()
        self.drawn = np.array([entry["drawn"] if same_shares else 0 for entry in entries], np.int64)
        self._consumed_before = np.array([entry["consumed"] for entry in entries], np.int64) - self.drawn
        self._absent = {name: entry | {"share": 0.0, "drawn": 0} for name, entry in unclaimed.items()}

    def _check_unchanged(self, source: Source, entry: Mapping[str, Any]) -> None:
        for key, value in (("seed", self.seed), ("seq_length", self.seq_length)):
            if entry[key] != value:
                raise DataError(
                    f"The run has read {source.name} with {key} {entry[key]}, and with {value} it would repeat some "
                    f"samples and skip others. Keep the old {key}, or start a new run with train.init_from."
                )
        if entry["fingerprint"] != source.fingerprint:
            raise DataError(
                f"{source.name} was rewritten after the checkpoint was saved: its tokens have changed. "
                "Restore it, or give the new files another name to read them from their start."
            )


def _claim_moved(unclaimed: dict[str, dict[str, Any]], source: Source) -> dict[str, Any]:
    for name, entry in unclaimed.items():
        if entry["fingerprint"] == source.fingerprint:
            return unclaimed.pop(name)
    return {"consumed": 0, "share": 0.0}


def _shares(weights: Mapping[str, float]) -> dict[str, float]:
    """Sorted by name, so that the order in which a config lists its sources does not matter."""
    by_prefix: dict[str, float] = {}
    for name, weight in weights.items():
        if not 0 <= weight < math.inf:
            raise DataError(f"The weight of {name} is {weight}, and must be a finite number, 0 or more.")
        if (prefix := source_name(name)) in by_prefix:
            raise DataError(f"The blend lists {prefix} twice.")
        by_prefix[prefix] = weight
    if not (total := math.fsum(by_prefix.values())):
        raise DataError("A blend needs a source with a weight above 0.")
    return {prefix: weight / total for prefix, weight in sorted(by_prefix.items()) if weight}
