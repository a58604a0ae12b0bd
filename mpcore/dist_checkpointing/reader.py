"""Reading mpcore's own checkpoints, in either storage, through the manifest alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from math import prod

import numpy as np

from mpcore.dist_checkpointing.boxes import (
    Box,
    Shape,
    corner,
    cut,
    extent,
    flat_index,
    grid,
    intersect,
    slab_shape,
    slices,
    volume,
    whole,
)
from mpcore.dist_checkpointing.errors import DamagedCheckpointError
from mpcore.dist_checkpointing.group import Group
from mpcore.dist_checkpointing.manifest import (
    ATTACHMENTS,
    BLOCK_BYTES,
    STORAGES,
    Manifest,
    StoredChunk,
    crc32c,
    read_manifest,
    unpack_checksums,
)
from mpcore.dist_checkpointing.memory import BufferPool, as_bytes, shaped, window
from mpcore.dist_checkpointing.source import StoredSource, TensorInfo
from mpcore.dist_checkpointing.storage import DTYPES
from mpcore.dist_checkpointing.stores import Reader, Store, fill

_READ_BYTES = 512 << 10  # so that the checksum and the copy find them in the cache


class Checkpoint(StoredSource):
    def __init__(self, store: Store) -> None:
        self.manifest = read_manifest(store)
        self.path, self.format, self.values = store.root, self.manifest.storage, self.manifest.values
        self.tensors = {key: TensorInfo(t.shape, DTYPES[t.dtype]) for key, t in self.manifest.tensors.items()}
        self.files, self.fingerprint = _Attachments(store, self.manifest), self.manifest.crc32c
        self._store, self._storage, self.threads = store, STORAGES[self.format], store.threads
        self._buffers = BufferPool(_READ_BYTES)

    def pieces(self, key: str, box: Box) -> Iterable[Box]:
        return [piece for _, piece in cut(box, self.manifest.tensors[key].chunk_shape)]

    def read_raw(self, key: str, box: Box, out: np.ndarray) -> None:
        for position, piece in cut(box, self.manifest.tensors[key].chunk_shape):
            self._read_piece(key, position, piece, out if piece == box else window(out, piece, corner(box)))

    def verify(self) -> list[str]:
        jobs: list[partial] = [
            partial(_read_file, self._store, self.manifest, name) for name in self.manifest.checksums
        ]
        jobs += [
            partial(self._read_piece, key, position, piece, None)
            for key, tensor in self.manifest.tensors.items()
            for position, piece in cut(whole(tensor.shape), tensor.chunk_shape)
        ]
        return collect_damage(jobs)

    def _read_piece(self, key: str, position: Shape, piece: Box, out: np.ndarray | None) -> None:
        """Read a box within one chunk. Without `out`, only check it."""
        tensor = self.manifest.tensors[key]
        layout = tensor.layout
        chunk = tensor.chunks[flat_index(position, grid(layout.shape, layout.chunk_shape))]
        shape, itemsize = self._storage.stored_shape(layout, position), layout.dtype.itemsize
        size = prod(shape) * itemsize
        if out is not None and out.shape == shape and out.flags.c_contiguous:
            payload = as_bytes(out).data
            views = [payload[start : start + _READ_BYTES] for start in range(0, size, _READ_BYTES)]
            self._read_range(key, chunk, size, range(size), lambda: views)
            return
        origin = [index * step for index, step in zip(position, layout.chunk_shape, strict=True)]
        wanted = whole(shape) if out is None else tuple([(s.start, s.stop) for s in slices(piece, origin)])
        first, last = flat_index(corner(wanted), shape), flat_index([stop - 1 for _, stop in wanted], shape)
        span = range(first * itemsize, (last + 1) * itemsize)

        def through_buffer() -> Iterator[memoryview]:
            with self._buffers.borrow() as buffer:
                end = 0
                for _, slab in cut(whole(shape), slab_shape(shape, _READ_BYTES // itemsize)):
                    start, end = end, end + volume(slab) * itemsize
                    if start < span.stop and span.start < end:
                        yield buffer[max(span.start - start, 0) : min(span.stop, end) - start].data
                        if out is not None and (common := intersect(slab, wanted)) is not None:
                            stored = window(shaped(buffer, extent(slab), layout.dtype), common, corner(slab))
                            np.copyto(window(out, common, corner(wanted)), stored)

        self._read_range(key, chunk, size, span, through_buffer)

    def _read_range(
        self, key: str, chunk: StoredChunk, size: int, span: range, views: Callable[[], Iterable[memoryview]]
    ) -> None:
        """Read `span` of a payload of `size` bytes into successive views.

        The blocks that it touches are checked whole, and with the first or the last, the header or the trailer.
        """
        header_crc, *running, trailer_crc = unpack_checksums(chunk.checksums)
        if len(running) != -(-size // BLOCK_BYTES):
            raise DamagedCheckpointError(f"{key}: the manifest of {self.path} has the wrong number of checksums")
        first, last = span.start // BLOCK_BYTES, -(-span.stop // BLOCK_BYTES)
        start, stop = first * BLOCK_BYTES, min(last * BLOCK_BYTES, size)
        header, trailer = chunk.header if start == 0 else 0, chunk.trailer if stop == size else 0

        def consume(reader: Reader, file_size: int) -> None:
            path, recorded = self._store.locate(chunk.file), self.manifest.sizes[chunk.file]
            if file_size != recorded:
                raise DamagedCheckpointError(f"{path} has {file_size:,} bytes, not {recorded:,}")
            blocks = chain(_scratch(span.start - start), views(), _scratch(stop - span.stop))
            if (
                (header and _checksum(reader, _scratch(header), 0) != header_crc)
                or _checksum(reader, blocks, running[first - 1] if first else 0) != running[last - 1]
                or (trailer and _checksum(reader, _scratch(trailer), 0) != trailer_crc)
            ):
                raise DamagedCheckpointError(f"{path} does not match its checksum")

        position = chunk.start + chunk.header + start - header
        try:
            self._store.stream(chunk.file, position, header + stop - start + trailer, consume)
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(f"tensor {key} is damaged: {error}") from None


def _checksum(reader: Reader, views: Iterable[memoryview], crc: int) -> int | None:
    """Fill the views, and continue a checksum over them. None where the file ends first."""
    for view in views:
        if not fill(reader, view):
            return None
        crc = crc32c(view, crc)
    return crc


def _scratch(size: int) -> list[memoryview]:
    return [memoryview(bytearray(size))] if size else []


class _Attachments(Mapping[str, bytes]):
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self._names = [name.removeprefix(ATTACHMENTS) for name in manifest.checksums if name.startswith(ATTACHMENTS)]

    def __getitem__(self, name: str) -> bytes:
        if name not in self._names:
            raise KeyError(name)
        return _read_file(self._store, self._manifest, ATTACHMENTS + name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def collect_damage(jobs: Iterable[partial]) -> list[str]:
    problems = set()

    def check(job: partial) -> None:
        try:
            job()
        except DamagedCheckpointError as error:
            problems.add(str(error))

    Group(alone=True).run(check, jobs)
    return sorted(problems)


def _read_file(store: Store, manifest: Manifest, name: str) -> bytes:
    content = store.read(name, manifest.sizes[name])
    if crc32c(content) != manifest.checksums[name]:
        raise DamagedCheckpointError(f"{store.locate(name)} does not match its checksum")
    return content
