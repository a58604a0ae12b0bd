"""The format of torch.distributed.checkpoint (DCP). Each chunk is what `torch.save` would write: an uncompressed zip.

The zip is framed here around the chunk's bytes, since `torch.save` copies them and costs 50 µs or more a call.
"""

import io
import pickle
import struct
from collections.abc import Iterator, Mapping
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from fastcrc.crc32 import iso_hdlc as zip_crc

from mpcore.dist_checkpointing.boxes import Shape, cell_box, corner, cut, extent, whole
from mpcore.dist_checkpointing.storage import DTYPES, Layout, Storage, dtype_name

if TYPE_CHECKING:
    from mpcore.dist_checkpointing.manifest import Manifest

METADATA = ".metadata"
VALUES = "values.distcp"
_PAYLOAD = b"archive/data/0"


class TorchStorage(Storage):
    name = "torch"
    packs_chunks = True

    def file_name(self, key: str, position: Shape, rank: int, number: int) -> str:
        return f"__{rank}_{number}.distcp"

    def stored_shape(self, layout: Layout, position: Shape) -> Shape:
        return extent(cell_box(position, layout.chunk_shape, layout.shape))

    def header_size(self, dtype: torch.dtype, shape: Shape) -> int:
        return sum(map(len, _zip_frame(dtype, shape)[:2])) + 4

    def frame(self, dtype: torch.dtype, shape: Shape, payload: np.ndarray, crc: int) -> tuple[bytes, bytes]:
        parts, checksum = _zip_frame(dtype, shape), zip_crc(payload.data).to_bytes(4, "little")
        return checksum.join(parts[:2]), checksum.join(parts[2:])

    def tensor_metadata(self, key: str, layout: Layout) -> dict[str, bytes]:
        return {}

    def root_metadata(self, manifest: "Manifest") -> dict[str, bytes]:
        from torch.distributed.checkpoint import metadata as dcp  # slow to import
        from torch.distributed.checkpoint.filesystem import _StorageInfo

        entries: dict[str, Any] = {}
        places, paths = {}, {}
        shared = {}  # one object for equal layouts keeps the pickle small and quick
        for key, tensor in manifest.tensors.items():
            layout = tensor.layout
            if layout not in shared:
                boxes = [box for _, box in cut(whole(layout.shape), layout.chunk_shape)]
                chunks = [dcp.ChunkStorageMetadata(torch.Size(corner(box)), torch.Size(extent(box))) for box in boxes]
                properties = dcp.TensorProperties(DTYPES[tensor.dtype])
                shared[layout] = dcp.TensorStorageMetadata(properties, torch.Size(layout.shape), chunks)
            entries[key] = shared[layout]
            for chunk, stored in zip(shared[layout].chunks, tensor.chunks, strict=True):
                length = stored.header + prod(chunk.sizes) * layout.dtype.itemsize + stored.trailer
                places[dcp.MetadataIndex(key, chunk.offsets)] = _StorageInfo(stored.file, stored.start, length)
        values = io.BytesIO()
        for path, value in _leaves(manifest.values, ()):
            key = ".".join(map(str, path))
            if key not in entries:
                blob = io.BytesIO()
                torch.save(value, blob)
                entries[key], paths[key] = dcp.BytesStorageMetadata(), path
                places[dcp.MetadataIndex(key)] = _StorageInfo(VALUES, values.tell(), values.write(blob.getvalue()))
        metadata = dcp.Metadata(entries, paths, places, dcp.StorageMeta(), "1.0.0")
        return {VALUES: values.getvalue(), METADATA: pickle.dumps(metadata, protocol=4)}

    def metadata_names(self, layouts: Mapping[str, Layout]) -> list[str]:
        return [METADATA, VALUES]


def _leaves(node: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """DCP's flattening: through every dict, and through the lists that hold one."""
    if not _holds_dict(node):
        yield path, node
        return
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _leaves(child, (*path, name))


def _holds_dict(node: Any) -> bool:
    return isinstance(node, dict) or (isinstance(node, list) and any(map(_holds_dict, node)))


def _tensor_pickle(dtype: torch.dtype, shape: Shape) -> bytes:
    """`_rebuild_tensor_v3(storage "0", 0, shape, strides, False, OrderedDict(), dtype)`."""

    def text(value: bytes) -> bytes:
        return pickle.BINUNICODE + struct.pack("<I", len(value)) + value

    def integers(*values: int) -> bytes:
        return b"".join(pickle.BININT + struct.pack("<i", value) for value in values)

    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    storage = text(b"storage") + b"ctorch.storage\nUntypedStorage\n" + text(b"0") + text(b"cpu")
    return b"\x80\x02ctorch._utils\n_rebuild_tensor_v3\n((%b%btQK\0(%bt(%bt\x89%bctorch\n%b\ntR." % (
        storage,
        integers(prod(shape) * dtype.itemsize),
        integers(*shape),
        integers(*strides),
        b"ccollections\nOrderedDict\n)R",
        dtype_name(dtype).encode(),
    )


@lru_cache(maxsize=1024)
def _zip_frame(dtype: torch.dtype, shape: Shape) -> tuple[bytes, bytes, bytes, bytes]:
    """The bytes before and after the payload, each in two parts, between which the payload's CRC-32 goes."""
    payload_size = prod(shape) * dtype.itemsize
    records = {
        b"archive/data.pkl": _tensor_pickle(dtype, shape),
        b"archive/byteorder": b"little",
        b"archive/version": b"3\n",
        _PAYLOAD: b"",
    }
    header = directory = b""
    for name, content in records.items():
        size, extra, comment = len(content), b"", b""
        if name == _PAYLOAD:  # an extra field aligns the payload, and a comment the next chunk
            size, padding = payload_size, -(len(header) + 34 + len(name)) % 64
            extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            comment = b" " * (-(size + len(directory) + 46 + len(name) + 22) % 64)
        common = struct.pack("<5H3IH", 20, 0, 0, 0, 33, zip_crc(content), size, size, len(name))
        in_header, in_directory = len(header) + 14, len(directory) + 16
        directory += b"PK\1\2\x14\0" + common + struct.pack("<4H2I", 0, len(comment), 0, 0, 0, len(header))
        directory += name + comment
        header += b"PK\3\4" + common + struct.pack("<H", len(extra)) + name + extra + content
    count = len(records)
    trailer = directory + b"PK\5\6" + struct.pack("<4H2IH", 0, 0, count, count, len(directory), len(header) + size, 0)
    return header[:in_header], header[in_header + 4 :], trailer[:in_directory], trailer[in_directory + 4 :]
