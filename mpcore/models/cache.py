"""The keys and values of the tokens generated so far."""

from torch import Tensor, nn


class KVCache:
    """Takes a whole prompt, and then one token at a time, up to `capacity` in all."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._length = capacity, 0
        self._buffers: dict[nn.Module, Tensor] = {}

    def advance(self, count: int) -> int:
        """Makes room for `count` tokens, and returns the position of the first."""
        if self._length + count > self._capacity or (self._length and count > 1):
            raise ValueError(f"a cache that holds {self._length} of {self._capacity} tokens cannot take {count} more")
        self._length += count
        return self._length - count

    def extend(self, layer: nn.Module, k_BSGD: Tensor, v_BSGD: Tensor) -> tuple[Tensor, Tensor]:
        batch, count, groups, size = k_BSGD.shape
        if layer not in self._buffers:
            self._buffers[layer] = k_BSGD.new_empty(2, batch, self._capacity, groups, size)
        keys, values = self._buffers[layer][:, :, : self._length]
        keys[:, -count:], values[:, -count:] = k_BSGD, v_BSGD
        return keys, values
