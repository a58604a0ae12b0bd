"""zarr format 3. An uncompressed chunk is its raw bytes and their CRC32C, so it is written and read in place."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mpcore.dist_checkpointing.boxes import Shape
from mpcore.dist_checkpointing.storage import Layout, Storage, dtype_name
from mpcore.dist_checkpointing.stores import folders_of, is_inside
from mpcore.errors import CheckpointError

if TYPE_CHECKING:
    from mpcore.dist_checkpointing.manifest import Manifest

_GROUP = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}'


class ZarrStorage(Storage):
    name = "zarr"
    packs_chunks = False

    def check(self, layouts: Mapping[str, Layout]) -> None:
        super().check(layouts)
        groups = folders_of(layouts)
        for key in layouts:
            if not is_inside(key) or "zarr.json" in key.split("/") or key in groups:
                raise CheckpointError(f"{key!r} cannot name a zarr array; rename it, or save with format='torch'")

    def file_name(self, key: str, position: Shape, rank: int, number: int) -> str:
        return ".".join([f"{key}/c", *map(str, position)])

    def stored_shape(self, layout: Layout, position: Shape) -> Shape:
        return layout.chunk_shape

    def header_size(self, dtype: torch.dtype, shape: Shape) -> int:
        return 0

    def frame(self, dtype: torch.dtype, shape: Shape, payload: np.ndarray, crc: int) -> tuple[bytes, bytes]:
        return b"", crc.to_bytes(4, "little")

    def tensor_metadata(self, key: str, layout: Layout) -> dict[str, bytes]:
        return {f"{key}/zarr.json": _array_metadata(layout)}

    def root_metadata(self, manifest: "Manifest") -> dict[str, bytes]:
        return dict.fromkeys(_group_files(manifest.tensors), _GROUP)

    def metadata_names(self, layouts: Mapping[str, Layout]) -> list[str]:
        return [*(f"{key}/zarr.json" for key in layouts), *_group_files(layouts)]


def _group_files(keys: Iterable[str]) -> list[str]:
    return [f"{group}/zarr.json".lstrip("/") for group in sorted(folders_of(keys), reverse=True)]


@lru_cache(maxsize=256)
def _array_metadata(layout: Layout) -> bytes:
    name = dtype_name(layout.dtype)
    data_type = "uint8" if name.startswith("float8") else {"bfloat16": "int16", "complex32": "int32"}.get(name, name)
    fill_values: dict[str, Any] = {"bool": False, "complex64": [0, 0], "complex128": [0, 0]}
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": layout.shape,
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": layout.chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": fill_values.get(data_type, 0),
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        "attributes": {"torch_dtype": name},
    }
    return json.dumps(metadata).encode()
