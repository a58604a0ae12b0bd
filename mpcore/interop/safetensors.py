"""safetensors files, single or sharded, read a box at a time."""

from collections.abc import Sequence
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from mpcore.dist_checkpointing import Source, TensorInfo
from mpcore.errors import CheckpointError
from mpcore.interop.files import RawTensor, parse_json, read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "BOOL": torch.bool, "U8": torch.uint8}


def weight_files(folder: Path) -> list[str]:
    """As in transformers, a single file wins over an index."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{folder / INDEX} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise CheckpointError(f"{folder / INDEX} names {name!r}, which is not a safetensors file in its folder")
    return sorted(set(weight_map.values()))


class Safetensors(Source):
    def __init__(self, folder: Path) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self._stored: dict[str, RawTensor] = {}
        for name in weight_files(folder):
            self._add(folder / name)

    def read(self, key: str, offset: Sequence[int], out: Tensor) -> None:
        self._stored[key].read(offset, out)

    def _add(self, path: Path) -> None:
        # The library checks the header against the file. Its slices would map the file and count towards memory.
        try:
            with safetensors.safe_open(path, "numpy") as checked, path.open("rb") as file:
                keys = checked.keys()
                header = parse_json(file.read(int.from_bytes(file.read(8), "little")), path)
                data_start = file.tell()
        except FileNotFoundError:
            raise CheckpointError(f"{path} is missing; mpcore reads Hugging Face weights from safetensors") from None
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"{path} is damaged or unreadable: {error}") from None
        for key in keys:
            entry = header[key]
            if key in self.tensors:
                raise CheckpointError(f"{key} is in both {self._stored[key].path} and {path}")
            if entry["dtype"] not in _DTYPES:
                raise CheckpointError(f"{path}: {key} is {entry['dtype']}; mpcore reads fp32, bf16 and fp16 weights")
            self.tensors[key] = TensorInfo(tuple(entry["shape"]), _DTYPES[entry["dtype"]])
            self._stored[key] = RawTensor.row_major(path, data_start + entry["data_offsets"][0], entry["shape"])
