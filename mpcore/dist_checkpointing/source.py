"""What every readable format offers: boxes of named tensors, JSON values and attached files."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Source(ABC):
    """A subclass sets `tensors` and implements `read`; the rest is optional."""

    tensors: Mapping[str, TensorInfo]
    values: Any = MappingProxyType({})  # the saved tree, without its tensors
    files: Mapping[str, bytes] = MappingProxyType({})

    @abstractmethod
    def read(self, key: str, offset: Sequence[int], out: Tensor) -> None:
        """Fill `out` with the box of its shape at `offset`. `load` passes CPU tensors of the stored dtype."""
