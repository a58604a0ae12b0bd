"""Megatron's token files: `.bin` holds the raw tokens, and `.idx` their type and the bounds of each sequence."""

import struct
from bisect import bisect_left
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mpcore.data.hub import typed_path
from mpcore.errors import DataError

DEMO = "demo"
MAGIC = b"MMIDIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents + 1
TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
CHECKED_SEQUENCES = 32


def as_prefix(path: str) -> str:
    """One spelling for `corpus`, `./corpus.bin` and `corpus.idx`. Files that are named demo are `./demo`."""
    prefix = str(typed_path(path))
    if prefix.endswith((".bin", ".idx")) and not Path(f"{prefix}.idx").exists():
        prefix = prefix[:-4]
    return f"./{DEMO}" if prefix == DEMO else prefix


def source_name(name: str) -> str:
    return name if name == DEMO else as_prefix(name)


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<i4")


def write_index(file: BinaryIO, dtype: np.dtype, lengths: np.ndarray, ends_document: np.ndarray) -> None:
    """Index sequences of `lengths` tokens, given for each whether it is the last of its document."""
    code = next(code for code, name in TOKEN_TYPES.items() if dtype == name)
    document_starts = np.append(0, np.flatnonzero(ends_document) + 1)
    file.write(HEADER.pack(MAGIC, VERSION, code, len(lengths), len(document_starts)))
    file.write(lengths.astype("<i4", copy=False).data)
    file.write(((np.cumsum(lengths, dtype="<i8") - lengths) * dtype.itemsize).data)
    file.write(document_starts.astype("<i8", copy=False).data)


def read_token_type(prefix: str) -> np.dtype:
    """Check that the two files are whole and belong together, in a time that does not depend on their size."""
    index = Path(f"{prefix}.idx")
    with index.open("rb") as file:
        header = file.read(HEADER.size)
    if len(header) < HEADER.size or not header.startswith(MAGIC):
        raise DataError(f"{index} does not start with the header of a Megatron index.")
    _, version, code, sequences, documents = HEADER.unpack(header)
    if version != VERSION or code not in TOKEN_TYPES:
        raise DataError(f"{index} has version {version} and token type {code}, which mpcore cannot read.")
    size, expected_size = index.stat().st_size, HEADER.size + 12 * sequences + 8 * documents
    if size not in (expected_size, expected_size + sequences):  # a multimodal index adds a byte for each sequence
        raise DataError(f"{index} is cut or damaged: it has {size:,} bytes, and its header implies {expected_size:,}.")
    if not sequences or not documents:
        raise DataError(f"{index} lists no documents.")

    dtype, lengths, offsets, first_sequences = _tables(index)
    checked = np.linspace(0, sequences - 1, min(sequences, CHECKED_SEQUENCES)).round().astype(np.int64)
    ends = offsets[checked] + lengths[checked].astype(np.int64) * dtype.itemsize
    if offsets[0] or (ends[:-1] != offsets[checked[:-1] + 1]).any() or first_sequences[-1] != sequences:
        raise DataError(f"{index} is damaged: its lengths, offsets and documents disagree.")
    if (size := Path(f"{prefix}.bin").stat().st_size) != ends[-1]:
        raise DataError(f"{prefix}.bin has {size:,} bytes, but {index} describes {ends[-1]:,}: one is cut or replaced.")
    if not size:
        raise DataError(f"{prefix}.bin holds no tokens.")
    return dtype


def document_starts(prefix: str, start: int, stop: int) -> np.ndarray:
    """The positions in [start, stop) of the tokens that begin a document, ascending and each once."""
    index = Path(f"{prefix}.idx")
    try:
        dtype, _, offsets, first_sequences = _tables(index)
        # Bisection by hand, since np.searchsorted would copy a whole table to align it.
        sequences = [bisect_left(offsets, position * dtype.itemsize) for position in (start, stop)]
        low, high = (bisect_left(first_sequences, sequence) for sequence in sequences)
        positions, rests = np.divmod(np.unique(offsets[first_sequences[low:high]]), dtype.itemsize)
        if rests.any() or (positions < start).any() or (positions >= stop).any():
            raise ValueError("its offsets are out of order")
    except (OSError, ValueError, LookupError, struct.error) as error:
        raise DataError(f"Cannot read the documents' bounds from {index}: {error}") from error
    return positions


def _tables(index: Path) -> tuple[np.dtype, np.ndarray, np.ndarray, np.ndarray]:
    """The token type; each sequence's length and byte offset; and each document's first sequence, then their count."""
    content = np.asarray(np.memmap(index, np.uint8, "r"))
    _, _, code, sequences, documents = HEADER.unpack_from(content.data)
    lengths = np.frombuffer(content.data, "<i4", sequences, HEADER.size)
    table = np.frombuffer(content.data, "<i8", sequences + documents, HEADER.size + 4 * sequences)
    return np.dtype(TOKEN_TYPES[code]), lengths, table[:sequences], table[sequences:]
