"""The order of samples, as arithmetic: nothing is stored, and no result depends on the batch size or the layout."""

import numpy as np

FEISTEL_ROUNDS = 8


def interleave(shares: np.ndarray, drawn: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The source of each of the next `count` samples, and how many that source has given before it.

    Of the sources that are not ahead of their share, the one that would fall a whole sample behind first goes next.
    This is Balinski and Young's quota method: at every point, each source is within one sample of its share.
    """
    if len(shares) == 1:
        return np.zeros(count, np.int64), drawn[0] + np.arange(count)
    sources, earlier = np.empty((2, count), np.int64)
    given, total = drawn.astype(np.float64), int(drawn.sum())
    deadlines = (given + 1) / shares
    for row in range(count):
        source = np.where(given < shares * (total + row + 1), deadlines, np.inf).argmin()
        sources[row], earlier[row] = source, given[source]
        given[source] += 1
        deadlines[source] = (given[source] + 1) / shares[source]
    return sources, earlier


def shuffle(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Elementwise, the sample at a position of an endless stream in which each epoch permutes `range(size)` anew.

    A Feistel network permutes the smallest square that holds the epoch. A value that lands beyond the epoch is
    permuted again until it is inside, which keeps the map a bijection.
    """
    sizes = sizes.astype(np.uint64)
    epochs, values = np.divmod(positions.astype(np.uint64), sizes)
    keys = _mix(keys + _mix(epochs))
    sides = np.ceil(np.sqrt(sizes)).astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        side, key = sides[pending], keys[pending]
        left, right = np.divmod(values[pending], side)
        for round_number in range(FEISTEL_ROUNDS):
            left, right = right, (left + _mix(key + right * FEISTEL_ROUNDS + round_number) % side) % side
        values[pending] = left * side + right
        pending = pending[values[pending] >= sizes[pending]]
    return values.astype(np.int64)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)
