"""safetensors files, single or sharded, read and written a box at a time."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import safetensors
import torch

from mpcore.dist_checkpointing import Source, TensorInfo
from mpcore.dist_checkpointing.boxes import Box, corner, extent, slabs, volume, whole
from mpcore.dist_checkpointing.group import Group
from mpcore.dist_checkpointing.memory import BufferPool, as_tensor, shaped
from mpcore.dist_checkpointing.stores import PAGE, LocalStore
from mpcore.errors import CheckpointError
from mpcore.interop.files import RawFiles, blaming, bytes_of, read_json
from mpcore.interop.stream import size_of

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9
_PIECE_BYTES = 4 << 20
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "BOOL": torch.bool, "U8": torch.uint8}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()} | {torch.float8_e4m3fn: "F8_E4M3"}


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


def open_safetensors(folder: Path) -> Source:
    files = RawFiles()
    for path in (folder / name for name in weight_files(folder)):
        if not path.is_file():
            raise CheckpointError(f"{path} is missing; mpcore reads Hugging Face weights from safetensors only")
        # The library checks the header against the file. Its slices would map the file and count towards memory.
        with blaming(path), safetensors.safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for key in checked.keys():  # noqa: SIM118
                entry = header[key]
                if entry["dtype"] not in _DTYPES:
                    raise CheckpointError(f"{path}: {key} is {entry['dtype']}; mpcore reads fp32, bf16 and fp16")
                info = TensorInfo(tuple(entry["shape"]), _DTYPES[entry["dtype"]])
                files.add(key, info, path, file.tell() + entry["data_offsets"][0])
    return files


def write_safetensors(source: Source, folder: Path, writer: int = 0, writers: int = 1) -> None:
    """Durably, and in bounded memory: the library's own writer needs all of a file's tensors at once.

    Where several processes call this, each writes its share of the files.
    """
    shards: list[list[str]] = []
    room = 0
    for key, info in source.tensors.items():
        if not shards or size_of(info) > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(key)
        room -= size_of(info)
    files = [
        (f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else SINGLE, keys)
        for number, keys in enumerate(shards, 1)
    ]
    for name, keys in files[writer::writers]:
        _write_file(source, keys, folder / name)
    if shards[1:] and writer == 0:
        weight_map = {key: name for name, keys in files for key in keys}
        index = {"metadata": {"total_size": sum(map(size_of, source.tensors.values()))}, "weight_map": weight_map}
        LocalStore(str(folder)).write(INDEX, [json.dumps(index, indent=2).encode()])


def _write_file(source: Source, keys: Sequence[str], path: Path) -> None:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    jobs, end = [], 0
    for key in sorted(keys, key=lambda key: -source.tensors[key].dtype.itemsize):  # so that each is aligned
        shape, dtype = info = source.tensors[key]
        entries[key] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": [end, end + size_of(info)]}
        for box in slabs(whole(shape), _PIECE_BYTES // dtype.itemsize):
            jobs.append((key, box, end))
            end += volume(box) * dtype.itemsize
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    buffers = BufferPool(_PIECE_BYTES + PAGE)

    def write_piece(job: tuple[str, Box, int]) -> None:
        key, box, offset = job
        dtype, start = source.tensors[key].dtype, len(header) + offset
        with buffers.borrow() as buffer:
            piece = as_tensor(shaped(buffer[start % PAGE :], extent(box), dtype), dtype)
            source.read(key, corner(box), piece)
            content = bytes_of(piece)
            first = min(-start % PAGE, len(content))
            last = len(content) - (len(content) - first) % PAGE
            for descriptor, low, high in ((cached, 0, first), (direct, first, last), (cached, last, len(content))):
                _write_at(descriptor, content[low:high], start + low)

    with ExitStack() as files:
        direct = cached = files.enter_context(path.open("xb")).fileno()
        if LocalStore(str(path.parent)).direct:  # whole pages go past the page cache, as a checkpoint's do
            with suppress(OSError):
                os.posix_fallocate(cached, 0, len(header) + end)
                direct = os.open(path, os.O_WRONLY | os.O_DIRECT)
                files.callback(os.close, direct)
        _write_at(cached, memoryview(header), 0)
        Group(alone=True).run(write_piece, jobs)
        os.fsync(cached)


def _write_at(descriptor: int, content: memoryview, start: int) -> None:
    done = 0
    while done < len(content):
        done += os.pwrite(descriptor, content[done:], start + done)
