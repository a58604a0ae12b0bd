"""The keys and values of the tokens generated so far."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class KVCache:
    """Takes a whole prompt, and then one token at a time. It grows as it fills."""

    def __init__(self) -> None:
        self._length = 0
        self._buffers: dict[nn.Module, Tensor] = {}

    def advance(self, count: int) -> int:
        """Makes room for `count` tokens, and returns the position of the first."""
        if self._length and count > 1:
            raise ValueError(f"after the prompt a cache takes one token at a time, not {count}")
        self._length += count
        return self._length - count

    def extend(self, layer: nn.Module, k_BSGD: Tensor, v_BSGD: Tensor) -> tuple[Tensor, Tensor]:
        new = torch.stack([k_BSGD, v_BSGD])
        buffer = self._buffers.setdefault(layer, new)
        if buffer.shape[2] < self._length:
            buffer = self._buffers[layer] = F.pad(buffer, (0, 0, 0, 0, 0, self._length // 2))
        filled = buffer[:, :, : self._length]
        filled[:, :, -new.shape[2] :] = new
        return filled[0], filled[1]
