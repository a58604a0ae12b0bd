"""Bounded reads of other tools' files: JSON of a limited size, and boxes of tensors that lie in a file as raw bytes."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcore.dist_checkpointing import Source, TensorInfo
from mpcore.dist_checkpointing.memory import as_bytes, raw_array
from mpcore.errors import CheckpointError, MpcoreError

MAX_SIDE_FILE_BYTES = 64 << 20
_WINDOW_BYTES = 4 << 20
_PAGE_BYTES = 4096


def read_side_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_SIDE_FILE_BYTES:
            raise CheckpointError(
                f"{path} is larger than the {MAX_SIDE_FILE_BYTES >> 20} MiB that such a file may have"
            )
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def parse_json(text: bytes, name: object) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{name} is not a JSON object")
    return parsed


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_side_file(path), path)


def bytes_of(contiguous: Tensor) -> memoryview:
    return as_bytes(raw_array(contiguous)).data


class RawTensor(NamedTuple):
    path: Path
    start: int
    strides: tuple[int, ...]

    def read(self, offset: Sequence[int], out: Tensor) -> None:
        start = self.start + out.itemsize * sum(at * stride for at, stride in zip(offset, self.strides, strict=True))
        try:
            with self.path.open("rb", buffering=0) as file:
                if out.numel():
                    self._fill(file.fileno(), start, out)
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path}: {error.strerror}") from None

    def _fill(self, file: int, start: int, out: Tensor) -> None:
        steps = [(stride * out.itemsize, axis) for axis, stride in enumerate(self.strides) if out.shape[axis] > 1]
        span = out.itemsize + sum(step * (out.shape[axis] - 1) for step, axis in steps)
        if out.is_contiguous() and all(self.strides[axis] == out.stride(axis) for _, axis in steps):
            self._read_exactly(file, start, bytes_of(out))
            return
        step, axis = max(steps)
        row_bytes = out.nbytes // out.shape[axis]
        if out.is_contiguous() and step - row_bytes >= _PAGE_BYTES and steps[1:] == [(out.itemsize, out.dim() - 1)]:
            rows = bytes_of(out)  # columns of a wide matrix: skip the others
            for row in range(out.shape[axis]):
                self._read_exactly(file, start + row * step, rows[row * row_bytes : (row + 1) * row_bytes])
        elif span <= _WINDOW_BYTES:
            window = torch.empty(span // out.itemsize, dtype=out.dtype)
            self._read_exactly(file, start, bytes_of(window))
            out.copy_(window.as_strided(out.shape, self.strides))
        else:
            first, second = out.tensor_split(2, axis)
            self._fill(file, start, first)
            self._fill(file, start + first.shape[axis] * step, second)

    def _read_exactly(self, file: int, start: int, buffer: memoryview) -> None:
        while buffer:
            if not (count := os.preadv(file, [buffer], start)):
                raise CheckpointError(f"{self.path} is cut short: it has no byte {start}")
            start, buffer = start + count, buffer[count:]


class RawFiles(Source):
    def __init__(self) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self._places: dict[str, RawTensor] = {}

    def add(self, key: str, info: TensorInfo, path: Path, start: int, strides: Sequence[int] | None = None) -> None:
        if key in self._places:
            raise CheckpointError(f"{key} is in both {self._places[key].path} and {path}")
        row_major = [prod(info.shape[axis + 1 :]) for axis in range(len(info.shape))]
        self.tensors[key], self._places[key] = info, RawTensor(path, start, tuple(strides or row_major))

    def read(self, key: str, offset: Sequence[int], out: Tensor) -> None:
        self._places[key].read(offset, out)


@contextmanager
def blaming(path: object) -> Iterator[None]:
    """For parsing, where a damaged pickle, zip or header can raise nearly anything."""
    try:
        yield
    except MpcoreError:
        raise
    except Exception as error:
        raise CheckpointError(f"{path} is damaged or unreadable: {type(error).__name__}: {error}") from error
