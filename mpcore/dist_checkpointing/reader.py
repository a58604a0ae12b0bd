"""Reading mpcore's own checkpoints, in either storage, through the manifest alone."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from math import prod

import numpy as np

from mpcore.dist_checkpointing.boxes import Box, Shape, corner, cut, extent, flat_index, grid, whole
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
from mpcore.dist_checkpointing.plan import CHUNK_BYTES
from mpcore.dist_checkpointing.source import StoredSource, TensorInfo
from mpcore.dist_checkpointing.storage import DTYPES
from mpcore.dist_checkpointing.stores import Reader, Store, fill

_BLOCKS_PER_READ = 2  # so that the checksum finds them in the cache


class Checkpoint(StoredSource):
    def __init__(self, store: Store) -> None:
        self.manifest = read_manifest(store)
        self.path, self.format, self.values = store.root, self.manifest.storage, self.manifest.values
        self.tensors = {key: TensorInfo(t.shape, DTYPES[t.dtype]) for key, t in self.manifest.tensors.items()}
        self.files = _Attachments(store, self.manifest)
        self._store, self._storage, self.threads = store, STORAGES[self.format], store.threads
        self._buffers = BufferPool(CHUNK_BYTES)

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
        """Read a box within one chunk. Without `out`, only check the whole chunk."""
        tensor = self.manifest.tensors[key]
        layout = tensor.layout
        chunk = tensor.chunks[flat_index(position, grid(layout.shape, layout.chunk_shape))]
        shape, itemsize = self._storage.stored_shape(layout, position), layout.dtype.itemsize
        size = prod(shape) * itemsize
        if out is not None and out.flags.c_contiguous and extent(piece) == shape:
            return self._read_range(key, chunk, as_bytes(out).data, 0, size)
        with self._buffers.borrow() as buffer:
            if out is None:
                return self._read_range(key, chunk, buffer[:size].data, 0, size)
            origin = tuple([index * step for index, step in zip(position, layout.chunk_shape, strict=True)])
            first = flat_index([start - base for (start, _), base in zip(piece, origin, strict=True)], shape)
            last = flat_index([stop - 1 - base for (_, stop), base in zip(piece, origin, strict=True)], shape)
            self._read_range(key, chunk, buffer[:size].data, first * itemsize, (last + 1) * itemsize)
            return np.copyto(out, window(shaped(buffer, shape, layout.dtype), piece, origin))

    def _read_range(self, key: str, chunk: StoredChunk, payload: memoryview, start: int, stop: int) -> None:
        """Read and check the blocks that hold `payload[start:stop]`, with the header or trailer that they touch."""
        header_crc, *running, trailer_crc = unpack_checksums(chunk.checksums)
        if len(running) != -(-len(payload) // BLOCK_BYTES):
            raise DamagedCheckpointError(f"{key}: the manifest of {self.path} has the wrong number of checksums")
        first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
        segments = []  # where to read to, and the running checksum before and after
        if first == 0 and chunk.header:
            segments.append((memoryview(bytearray(chunk.header)), 0, header_crc))
        for block in range(first, last, _BLOCKS_PER_READ):
            end = min(block + _BLOCKS_PER_READ, last)
            view = payload[block * BLOCK_BYTES : end * BLOCK_BYTES]
            segments.append((view, running[block - 1] if block else 0, running[end - 1]))
        if last == len(running):
            segments.append((memoryview(bytearray(chunk.trailer)), 0, trailer_crc))

        def consume(reader: Reader, file_size: int) -> None:
            if file_size != self.manifest.sizes[chunk.file]:
                raise DamagedCheckpointError(
                    f"{self._store.locate(chunk.file)} has {file_size:,} bytes, not {self.manifest.sizes[chunk.file]:,}"
                )
            for view, before, after in segments:
                if not fill(reader, view) or crc32c(view, before) != after:
                    raise DamagedCheckpointError(f"{self._store.locate(chunk.file)} does not match its checksum")

        position = chunk.start + (chunk.header + first * BLOCK_BYTES if first else 0)
        try:
            self._store.stream(chunk.file, position, sum(len(view) for view, _, _ in segments), consume)
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(f"tensor {key} is damaged: {error}") from None


class _Attachments(Mapping[str, bytes]):
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self._names = [
            name.removeprefix(ATTACHMENTS)
            for name in manifest.checksums
            if name.startswith(ATTACHMENTS) and not name.endswith("/zarr.json")
        ]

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
