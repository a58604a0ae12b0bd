"""Reading checkpoints that stock torch.distributed.checkpoint wrote, by byte ranges and without running a pickle."""

import io
import struct
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
from fastcrc.crc32 import iso_hdlc as zip_crc

from mpcore.dist_checkpointing import inert_pickle
from mpcore.dist_checkpointing.boxes import Box, box_at, corner, extent, intersect, tiling_flaw, volume
from mpcore.dist_checkpointing.errors import DamagedCheckpointError
from mpcore.dist_checkpointing.manifest import SIZE_LIMIT
from mpcore.dist_checkpointing.memory import BufferPool, window
from mpcore.dist_checkpointing.plan import CHUNK_BYTES
from mpcore.dist_checkpointing.reader import collect_damage
from mpcore.dist_checkpointing.source import StoredSource, TensorInfo
from mpcore.dist_checkpointing.storage import DTYPES
from mpcore.dist_checkpointing.stores import Store, is_inside
from mpcore.dist_checkpointing.torch_storage import METADATA
from mpcore.errors import CheckpointError


@dataclass
class _Blob(io.RawIOBase):
    """One `torch.save` archive inside a file."""

    store: Store
    file: str
    start: int
    size: int
    position: int = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max((0, self.position, self.size)[whence] + offset, 0)
        return self.position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self.size - self.position), 0)
        self.store.read_into(self.file, self.start + self.position, memoryview(buffer)[:count])
        self.position += count
        return count


@dataclass
class _Chunk:
    box: Box
    blob: _Blob
    lock: threading.Lock = field(default_factory=threading.Lock)
    place: tuple[int, tuple[int, ...]] | None = None  # of the first element in the file, and strides, in bytes


class DcpCheckpoint(StoredSource):
    """The only checksum is the zip's, of a whole chunk, so a chunk is read whole once before any of it is used."""

    format = "dcp"

    def __init__(self, store: Store) -> None:
        self.path, self._store = store.root, store
        self._buffers = BufferPool(CHUNK_BYTES)
        self._chunks: dict[str, list[_Chunk]] = {}
        self._objects: dict[str, _Blob] = {}
        self.tensors = tensors = {}
        content = store.read(METADATA, SIZE_LIMIT)
        with _as_damage(store.locate(METADATA)):
            metadata = inert_pickle.loads(content).state
            self._paths = metadata.get("planner_data") or {}
            blobs = {}
            for index, place in metadata["storage_data"].items():
                offset = index.state.get("offset")
                blobs[index.state["fqn"], None if offset is None else _size(offset)] = self._blob(place.state)
            for key, entry in metadata["state_dict_metadata"].items():
                if entry.name.endswith(".BytesStorageMetadata"):
                    self._objects[key] = blobs[key, None]
                    continue
                properties, shape = entry.state["properties"].state, _size(entry.state["size"])
                dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
                tensors[key] = TensorInfo(shape, DTYPES[dtype.name.removeprefix("torch.")])
                boxes = [box_at(_size(c.state["offsets"]), _size(c.state["sizes"])) for c in entry.state["chunks"]]
                boxes = [box for box in boxes if volume(box)]
                if prod(shape) and (flaw := tiling_flaw(shape, boxes)):
                    raise ValueError(f"{key}: {flaw}")
                self._chunks[key] = [_Chunk(box, blobs[key, corner(box)]) for box in boxes]

    @cached_property
    def values(self) -> dict[str, Any]:
        """Objects of other than built-in types are inert records."""
        tree: dict[Any, Any] = {}
        for key, blob in self._objects.items():
            value = self._object(key, blob)
            with _as_damage(self._store.locate(METADATA)):
                *parents, name = self._paths.get(key, (key,))
                node = tree
                for parent in parents:
                    node = node.setdefault(parent, {})
                node[name] = value
        return _restore_lists(tree)

    def read_raw(self, key: str, box: Box, out: np.ndarray) -> None:
        for chunk in self._chunks[key]:
            if (common := intersect(box, chunk.box)) is None:
                continue
            first, strides = self._locate(key, chunk)
            for piece in _short_spans(common, strides, out.itemsize):
                offsets = [start - base for start, base in zip(corner(piece), corner(chunk.box), strict=True)]
                start = first + sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
                with self._buffers.borrow() as buffer:
                    self._store.read_into(chunk.blob.file, start, buffer[: _span(piece, strides, out.itemsize)].data)
                    stored = np.ndarray(extent(piece), out.dtype, buffer, strides=strides)
                    np.copyto(window(out, piece, corner(box)), stored)

    def verify(self) -> list[str]:
        jobs: list[partial] = [partial(self._object, key, blob) for key, blob in self._objects.items()]
        jobs += [partial(self._locate, key, chunk) for key, chunks in self._chunks.items() for chunk in chunks]
        return collect_damage(jobs)

    def _blob(self, place: dict[str, Any]) -> _Blob:
        name = place["relative_path"]
        if place.get("transform_descriptors") or name.endswith(".safetensors"):
            raise CheckpointError(
                f"{self.path} was saved with DCP's extensions or as safetensors, which is not supported"
            )
        if not is_inside(name):
            raise ValueError(f"{name!r} points outside the checkpoint")
        return _Blob(self._store, name, int(place["offset"]), int(place["length"]))

    def _object(self, key: str, blob: _Blob) -> Any:
        with _as_damage(f"{key} in {self._store.locate(blob.file)}"):
            return _open_archive(blob)[2]

    def _locate(self, key: str, chunk: _Chunk) -> tuple[int, tuple[int, ...]]:
        blob, itemsize = chunk.blob, self.tensors[key].dtype.itemsize
        with chunk.lock, _as_damage(f"tensor {key} in {self._store.locate(blob.file)}"):
            if chunk.place is None:
                archive, prefix, tensor = _open_archive(blob)
                if tensor.name == "torch._utils._rebuild_parameter":
                    tensor = tensor.args[0]
                storage, offset, shape, strides = tensor.args[:4]
                record = archive.getinfo(f"{prefix}/data/{storage[2]}")
                start = blob.start + record_start(blob, record)
                strides = tuple(stride * itemsize for stride in strides)
                end = offset * itemsize + _span(chunk.box, strides, itemsize)
                if tuple(shape) != extent(chunk.box) or min((offset, *strides)) < 0 or end > record.file_size:
                    raise ValueError("its shape disagrees with the metadata")
                if record.compress_type or (
                    len(tensor.args) > 6 and isinstance(tensor.args[-1], dict) and tensor.args[-1]
                ):
                    raise CheckpointError(
                        f"{key} in {self.path} is compressed or a conjugate view, which is not supported"
                    )
                self._check_crc(blob.file, start, record)
                chunk.place = start + offset * itemsize, strides
            return chunk.place

    def _check_crc(self, file: str, start: int, record: zipfile.ZipInfo) -> None:
        if not record.CRC:  # torch can be told to write none
            return
        crc = 0
        with self._buffers.borrow() as buffer:
            for done in range(0, record.file_size, len(buffer)):
                view = buffer[: record.file_size - done].data
                self._store.read_into(file, start + done, view)
                crc = zip_crc(view, crc)
        if crc != record.CRC:
            raise ValueError("its checksum does not match")


def record_start(archive: io.RawIOBase | io.BufferedIOBase, record: zipfile.ZipInfo) -> int:
    """Where a record's data lies in its zip."""
    archive.seek(record.header_offset + 26)  # the lengths of the name and the extra field, which the data follows
    return record.header_offset + 30 + sum(struct.unpack("<2H", archive.read(4)))


@contextmanager
def _as_damage(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle or zip can raise nearly anything
        if isinstance(error, CheckpointError) and not isinstance(error, DamagedCheckpointError):
            raise
        raise DamagedCheckpointError(f"{what} is damaged: {error}") from error


def _open_archive(blob: _Blob) -> tuple[zipfile.ZipFile, str, Any]:
    """The zip, the folder of its records, and its object."""
    archive = zipfile.ZipFile(blob)
    prefix = archive.namelist()[0].partition("/")[0]
    record = archive.getinfo(f"{prefix}/data.pkl")
    if record.file_size > SIZE_LIMIT:
        raise ValueError(f"its pickle has {record.file_size:,} bytes")
    if not record.CRC:
        del record.CRC  # which makes zipfile skip the check
    return archive, prefix, inert_pickle.loads(archive.read(record))


def _size(record: Any) -> tuple[int, ...]:
    return tuple(map(int, record.args[0] if isinstance(record, inert_pickle.Record) else record))


def _span(box: Box, strides: tuple[int, ...], itemsize: int) -> int:
    return sum((size - 1) * stride for size, stride in zip(extent(box), strides, strict=True)) + itemsize


def _short_spans(box: Box, strides: tuple[int, ...], itemsize: int) -> Iterator[Box]:
    """`box` in pieces whose first and last elements lie within one buffer's length."""
    if _span(box, strides, itemsize) <= CHUNK_BYTES:
        yield box
        return
    axis = max((axis for axis, size in enumerate(extent(box)) if size > 1), key=strides.__getitem__)
    start, stop = box[axis]
    for half in ((start, (start + stop) // 2), ((start + stop) // 2, stop)):
        yield from _short_spans((*box[:axis], half, *box[axis + 1 :]), strides, itemsize)


def _restore_lists(node: Any) -> Any:
    """DCP's paths index lists by integers."""
    if type(node) is not dict:
        return node
    children = {name: _restore_lists(child) for name, child in node.items()}
    return [children[i] for i in range(len(node))] if node and set(node) == set(range(len(node))) else children
