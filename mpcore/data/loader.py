"""One data-parallel rank's rows of each global batch, read ahead on a thread."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mpcore.data.blend import Blend
from mpcore.data.order import interleave
from mpcore.labels import IGNORED

PREFETCHED_BATCHES = 2


@dataclass(frozen=True)
class Batch:
    tokens: np.ndarray  # int64 [rows, seq_length]
    labels: np.ndarray  # the tokens one place on; IGNORED in filler rows
    sample_ids: np.ndarray  # int64 [rows]: the position in the whole run's stream; -1 in filler rows
    state: dict[str, Any]  # the blend's, after this batch
    document_starts: np.ndarray | None  # bool, like the tokens; None unless the blend masks documents


class Loader:
    """Rank `r` gets samples `r`, `r + dp_size`, ... of each global batch, then filler so that all ranks have as many.

    It starts where the blend stands, and ends after `limit` samples over all ranks, if ever.
    """

    def __init__(
        self, blend: Blend, global_batch_size: int, *, dp_rank: int, dp_size: int, limit: int | None = None
    ) -> None:
        if global_batch_size < 1 or not 0 <= dp_rank < dp_size:
            raise ValueError(f"Cannot give rank {dp_rank} of {dp_size} its part of {global_batch_size} samples.")
        self._blend = blend
        self._global_batch_size = global_batch_size
        self._own = slice(dp_rank, None, dp_size)
        self._rows = -(-global_batch_size // dp_size)
        self._drawn, self._position = blend.drawn.copy(), blend.position
        self._end = None if limit is None else self._position + limit
        self._thread = ThreadPoolExecutor(1, "mpcore-loader")
        self._pending = deque(self._thread.submit(self._read_batch) for _ in range(PREFETCHED_BATCHES))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        # A failed read stays at the head, so that a caller who carries on cannot skip a batch.
        if not self._pending or (batch := self._pending[0].result()) is None:
            self.close()
            raise StopIteration
        self._pending.popleft()
        self._pending.append(self._thread.submit(self._read_batch))
        return batch

    def close(self) -> None:
        self._pending.clear()
        self._thread.shutdown(cancel_futures=True)

    def _read_batch(self) -> Batch | None:
        count = self._global_batch_size
        if self._end is not None and (count := min(count, self._end - self._position)) <= 0:
            return None
        sources, earlier = interleave(self._blend.shares, self._drawn, count)
        own = (sources[self._own], earlier[self._own])
        samples = self._blend.read(*own)
        sample_ids = np.arange(self._position, self._position + count)[self._own]
        self._drawn += np.bincount(sources, minlength=len(self._drawn))
        self._position += count
        return Batch(
            tokens=self._fill(samples[:, :-1], 0),
            labels=self._fill(samples[:, 1:], IGNORED),
            sample_ids=self._fill(sample_ids, -1),
            state=self._blend.state_dict(self._drawn),
            document_starts=self._fill(self._blend.document_starts(*own), 0) if self._blend.document_mask else None,
        )

    def _fill(self, rows: np.ndarray, filler: int) -> np.ndarray:
        return np.concatenate([rows, np.full((self._rows - len(rows), *rows.shape[1:]), filler, rows.dtype)])
