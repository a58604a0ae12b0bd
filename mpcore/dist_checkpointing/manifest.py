"""The manifest: what a checkpoint holds, where each chunk lies, and its checksums. See docs/checkpoint-format.md."""

import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from fastcrc.crc32 import iscsi as crc32c
from pydantic import Field, TypeAdapter, ValidationError

from mpcore.dist_checkpointing.boxes import grid
from mpcore.dist_checkpointing.errors import DamagedCheckpointError
from mpcore.dist_checkpointing.memory import MIB
from mpcore.dist_checkpointing.plan import CHUNK_BYTES
from mpcore.dist_checkpointing.storage import DTYPES, FRAME_LIMIT, Layout, Storage
from mpcore.dist_checkpointing.stores import Store, is_inside
from mpcore.dist_checkpointing.torch_storage import TorchStorage
from mpcore.dist_checkpointing.zarr_storage import ZarrStorage
from mpcore.errors import CheckpointError

MANIFEST = "manifest.json"
ATTACHMENTS = "files/"
VERSION = 1
SIZE_LIMIT = 512 * MIB
BLOCK_BYTES = 256 << 10  # the least that can be read and checked
STORAGES: Mapping[str, Storage] = {"zarr": ZarrStorage(), "torch": TorchStorage()}
_PREFIX = b'{"crc32c":"%08x",'

Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]


class StoredChunk(NamedTuple):
    file: str
    start: Count
    header: Annotated[Count, Field(le=FRAME_LIMIT)]
    trailer: Annotated[Count, Field(le=FRAME_LIMIT)]
    checksums: Annotated[str, Field(pattern="^([0-9a-f]{8}){3,}$")]  # header, payload up to each block's end, trailer


@dataclass
class StoredTensor:
    dtype: str
    shape: Annotated[tuple[Count, ...], Field(max_length=64)]
    chunk_shape: tuple[Count, ...]
    chunks: list[StoredChunk]  # in C order

    @property
    def layout(self) -> Layout:
        return Layout(DTYPES[self.dtype], self.shape, self.chunk_shape)


@dataclass
class Manifest:
    storage: Literal["zarr", "torch"]
    values: dict[str, Any]
    tensors: dict[str, StoredTensor]
    sizes: dict[str, Count]  # of every file but the manifest
    checksums: dict[str, Count]  # of the files that hold no chunks
    crc32c: str = ""  # its own, once it has been read

    def add_file(self, name: str, content: bytes) -> None:
        self.sizes[name], self.checksums[name] = len(content), crc32c(content)

    def encode(self) -> bytes:
        fields = {"format": "mpcore", "version": VERSION, **vars(self)}
        del fields["crc32c"]
        rest = json.dumps(fields, default=vars, separators=(",", ":")).encode()[1:]
        if len(rest) + len(_PREFIX % 0) > SIZE_LIMIT:
            raise CheckpointError(f"the manifest would pass its limit of {SIZE_LIMIT // MIB} MiB")
        return _PREFIX % crc32c(rest) + rest


_ADAPTER = TypeAdapter(Manifest)


def running_checksums(payload: np.ndarray) -> list[int]:
    """The CRC32C up to the end of each block, so that any run of blocks is checked in one pass."""
    checksums, crc, view = [], 0, payload.data
    for start in range(0, len(view), BLOCK_BYTES):
        checksums.append(crc := crc32c(view[start : start + BLOCK_BYTES], crc))
    return checksums


def pack_checksums(header: bytes, running: list[int], trailer: bytes) -> str:
    return struct.pack(f">{len(running) + 2}I", crc32c(header), *running, crc32c(trailer)).hex()


def unpack_checksums(text: str) -> tuple[int, ...]:
    return struct.unpack(f">{len(text) // 8}I", bytes.fromhex(text))


def read_manifest(store: Store) -> Manifest:
    content = store.read(MANIFEST, SIZE_LIMIT)
    try:
        fields = json.loads(content)
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise CheckpointError(
                f"{store} has format version {version}, and this mpcore reads up to version {VERSION}; upgrade mpcore"
            )
        prefix_size = len(_PREFIX % 0)
        if content[:prefix_size] != _PREFIX % crc32c(memoryview(content)[prefix_size:]):
            raise ValueError("its checksum does not match")
        if version != VERSION:
            raise ValueError("it has no format version")
        manifest = _ADAPTER.validate_python(fields)
        _check(manifest)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise DamagedCheckpointError(f"{store.locate(MANIFEST)} is damaged: {where}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"{store.locate(MANIFEST)} is damaged: {error}") from None
    return manifest


def _check(manifest: Manifest) -> None:
    for name in manifest.sizes:
        if not is_inside(name):
            raise ValueError(f"{name!r} points outside the checkpoint")
    if not manifest.checksums.keys() <= manifest.sizes.keys():
        raise ValueError("a file has a checksum but no size")
    for key, tensor in manifest.tensors.items():
        if manifest.storage == "zarr" and not is_inside(key):
            raise ValueError(f"{key!r} points outside the checkpoint")
        if not (
            tensor.dtype in DTYPES
            and len(tensor.shape) == len(tensor.chunk_shape)
            and 0 < prod(tensor.chunk_shape) * DTYPES[tensor.dtype].itemsize <= CHUNK_BYTES
            and len(tensor.chunks) == prod(grid(tensor.shape, tensor.chunk_shape))
            and all(chunk.file in manifest.sizes for chunk in tensor.chunks)
        ):
            raise ValueError(f"the entry of {key!r} is inconsistent")
