"""What a storage format decides: the names of files, the bytes around a chunk, and its own metadata."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from mpcore.dist_checkpointing.boxes import Shape
from mpcore.errors import CheckpointError

if TYPE_CHECKING:
    from mpcore.dist_checkpointing.manifest import Manifest

FRAME_LIMIT = 2048  # bytes of header and trailer around one chunk, at most

_DTYPE_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex32 complex64 "
    "complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)
DTYPES: Mapping[str, torch.dtype] = {name: getattr(torch, name) for name in _DTYPE_NAMES.split()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    chunk_shape: Shape


class Storage(ABC):
    name: str
    packs_chunks: bool  # whether small chunks share a file

    def check(self, layouts: Mapping[str, Layout]) -> None:
        """Refuse tensors that this format cannot hold."""
        for key, layout in layouts.items():
            if not isinstance(key, str):
                raise CheckpointError(f"a shard's key is a string, not {key!r}")
            if dtype_name(layout.dtype) not in DTYPES:
                raise CheckpointError(f"{key}: {layout.dtype} cannot be saved; view it as an integer dtype")

    @abstractmethod
    def file_name(self, key: str, position: Shape, rank: int, number: int) -> str: ...

    @abstractmethod
    def stored_shape(self, layout: Layout, position: Shape) -> Shape: ...

    @abstractmethod
    def header_size(self, dtype: torch.dtype, shape: Shape) -> int:
        """A multiple of 16, as is the whole framed chunk where chunks are packed."""

    @abstractmethod
    def frame(self, dtype: torch.dtype, shape: Shape, payload: np.ndarray, crc: int) -> tuple[bytes, bytes]:
        """The header and the trailer of a chunk, given its bytes and their CRC32C."""

    @abstractmethod
    def tensor_metadata(self, key: str, layout: Layout) -> dict[str, bytes]:
        """Files that describe one tensor, which any rank may write."""

    @abstractmethod
    def root_metadata(self, manifest: "Manifest") -> dict[str, bytes]:
        """Files that describe the whole, written in this order once all chunks are durable."""

    @abstractmethod
    def metadata_names(self, layouts: Mapping[str, Layout]) -> list[str]:
        """The names of both kinds of metadata."""
