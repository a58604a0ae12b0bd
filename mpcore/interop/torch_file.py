"""A file that `torch.save` wrote, read without running its pickle and without loading its tensors."""

import zipfile
from pathlib import Path
from typing import Any

from mpcore.dist_checkpointing import TensorInfo, inert_pickle
from mpcore.dist_checkpointing.dcp_reader import record_start
from mpcore.dist_checkpointing.storage import DTYPES
from mpcore.errors import CheckpointError
from mpcore.interop.files import MAX_SIDE_FILE_BYTES, RawFiles, blaming

_STORAGES = {"torch.FloatStorage": "float32", "torch.BFloat16Storage": "bfloat16", "torch.HalfStorage": "float16"}


class TorchFile:
    content: Any
    """Built-in values as they are, and inert records for tensors and all else."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with blaming(path), zipfile.ZipFile(path) as archive:
            self._records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
            pickled = self._records["data.pkl"]
            if pickled.file_size > MAX_SIDE_FILE_BYTES:
                raise CheckpointError(f"{path} has a pickle of more than {MAX_SIDE_FILE_BYTES >> 20} MiB")
            self.content = inert_pickle.loads(archive.read(pickled))

    def add_tensor(self, files: RawFiles, key: str, tensor: Any) -> None:
        """Makes one of the records in `content` readable from `files`."""
        with blaming(f"{key} in {self.path}"), self.path.open("rb") as file:
            if tensor.name == "torch._utils._rebuild_parameter":
                tensor = tensor.args[0]
            if tensor.name != "torch._utils._rebuild_tensor_v2" or tensor.args[0][1].name not in _STORAGES:
                raise CheckpointError(f"{key} in {self.path} is not a plain fp32, bf16 or fp16 tensor")
            (_, storage_type, number, *_), offset, shape, strides = tensor.args[:4]
            dtype, record = DTYPES[_STORAGES[storage_type.name]], self._records[f"data/{number}"]
            last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if record.compress_type or min(offset, *strides) < 0 or last >= record.file_size // dtype.itemsize:
                raise ValueError("it does not lie uncompressed within its storage")
            start = record_start(file, record)
            files.add(key, TensorInfo(tuple(shape), dtype), self.path, start + offset * dtype.itemsize, strides)
