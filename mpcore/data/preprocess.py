"""Tokenise a corpus, and publish its token files only once they are whole."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from mpcore.data.corpus import CHUNK_BYTES, Chunk, read_chunks
from mpcore.data.indexed import as_prefix, token_type, write_index
from mpcore.data.provenance import RECORD_SUFFIX, write_record
from mpcore.data.sources import fingerprint_tokens
from mpcore.data.tokenizer import Tokenizer
from mpcore.data.workers import parallel_map
from mpcore.errors import DataError


class Summary(NamedTuple):
    prefix: str
    documents: int
    tokens: int
    empty_documents: int


class _Task(NamedTuple):
    chunks: list[Chunk]
    input_bytes: int


class _Encoded(NamedTuple):
    tokens: bytes
    lengths: np.ndarray
    ends_document: np.ndarray
    empty_documents: int
    input_bytes: int


def write_token_files(
    files: Sequence[Path],
    output: str,
    tokenizer: Tokenizer,
    *,
    text_key: str = "text",
    workers: int = 1,
    on_progress: Callable[[int, int], None] | None = None,
) -> Summary:
    """Write `output.bin`, `output.idx` and the tokenizer's record. `on_progress` gets input bytes and tokens so far."""
    prefix, dtype = as_prefix(output), token_type(tokenizer.vocab_size)
    if output.endswith("/") or Path(prefix).name in ("", ".."):
        raise DataError(f"The output is the start of the files' names, not a folder: try {Path(output, 'corpus')}.")
    encode = partial(_encode, tokenizer, np.array([tokenizer.end_of_text], dtype))
    lengths, ends_document = bytearray(), bytearray()
    tokens = empty_documents = input_bytes = 0
    with (
        _publish(prefix) as (token_file, record_file, index_file),
        closing(parallel_map(encode, _tasks(files, text_key), workers)) as results,
    ):
        for result in results:
            token_file.write(result.tokens)
            lengths += result.lengths.data
            ends_document += result.ends_document.data
            tokens += len(result.tokens) // dtype.itemsize
            empty_documents += result.empty_documents
            input_bytes += result.input_bytes
            if on_progress:
                on_progress(input_bytes, tokens)
        if not tokens:
            raise DataError("The input holds no text.")
        write_index(index_file, dtype, np.frombuffer(lengths, np.int32), np.frombuffer(ends_document, bool))
        token_file.flush()
        write_record(record_file, tokenizer, fingerprint_tokens(np.memmap(token_file.name, dtype, "r")))
    return Summary(prefix, ends_document.count(True), tokens, empty_documents)


def _tasks(files: Sequence[Path], text_key: str) -> Iterator[_Task]:
    """Gather small chunks, such as those of many short files, until they are worth sending to a worker."""
    chunks, size, input_bytes = [], 0, 0
    for path in files:
        for chunk, read in read_chunks(path, text_key):
            chunks.append(chunk)
            size += chunk.size
            input_bytes += read
            if size >= CHUNK_BYTES:
                yield _Task(chunks, input_bytes)
                chunks, size, input_bytes = [], 0, 0
    if chunks:
        yield _Task(chunks, input_bytes)


def _encode(tokenizer: Tokenizer, end_of_text: np.ndarray, task: _Task) -> _Encoded:
    found = [(text, chunk.ends_document) for chunk in task.chunks for text in chunk.texts]
    texts, ends_document = [text for text, _ in found if text], [ends for text, ends in found if text]
    sequences = [
        ids.astype(end_of_text.dtype).tobytes() + end_of_text.tobytes() * ends
        for ids, ends in zip(tokenizer.encode(texts), ends_document, strict=True)
    ]
    lengths = np.array([len(sequence) // end_of_text.itemsize for sequence in sequences], np.int32)
    return _Encoded(
        b"".join(sequences), lengths, np.array(ends_document, bool), len(found) - len(texts), task.input_bytes
    )


@contextmanager
def _publish(prefix: str) -> Iterator[tuple[BinaryIO, BinaryIO, BinaryIO]]:
    """An earlier index goes first and the new one comes last, so old and new files never pass for a pair."""
    targets = [Path(prefix + suffix) for suffix in (".bin", RECORD_SUFFIX, ".idx")]
    folder = targets[0].parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f"{Path(prefix).name}.partial-", dir=folder) as scratch:
            drafts = [Path(scratch, target.name) for target in targets]
            with drafts[0].open("wb") as tokens, drafts[1].open("wb") as record, drafts[2].open("wb") as index:
                yield tokens, record, index
                for file in (tokens, record, index):
                    file.flush()
                    os.fsync(file.fileno())
            targets[-1].unlink(missing_ok=True)
            for draft, target in zip(drafts, targets, strict=True):
                draft.replace(target)
    except OSError as error:
        raise DataError(f"Cannot write {targets[0]}: {error}") from error
