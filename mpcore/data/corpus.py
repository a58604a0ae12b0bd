"""Find a corpus's files and cut them into chunks of text, which worker processes parse."""

import bz2
import glob
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from mpcore.data.hub import typed_path
from mpcore.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 2**18
MAX_LINE_BYTES = 2**28
UP_TO_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


@dataclass(frozen=True)
class Texts:
    texts: list[str]
    ends_document: bool = True  # false for each piece of a long text file but the last

    @property
    def size(self) -> int:
        return sum(map(len, self.texts))


@dataclass(frozen=True)
class JsonLines:
    """Parsed only when `texts` is read, so that the workers share that work."""

    path: Path
    first_line: int
    content: bytes
    key: str
    ends_document = True

    @property
    def size(self) -> int:
        return len(self.content)

    @property
    def texts(self) -> list[str]:
        texts = []
        for number, line in enumerate(self.content.splitlines(), self.first_line):
            try:
                if decoded := line.decode("utf-8-sig").strip():
                    texts.append(self._text(json.loads(decoded, strict=False)))
            except json.JSONDecodeError as error:
                cause = f"not one whole JSON object ({error.msg}: column {error.colno}); JSONL has one on each line"
                raise DataError(f"{self.path}, line {number}: {cause}.") from error
            except (UnicodeDecodeError, UnicodeEncodeError) as error:
                raise DataError(f"{self.path}, line {number}: not valid UTF-8 ({error.reason}).") from error
            except (ValueError, RecursionError) as error:
                raise DataError(f"{self.path}, line {number}: {error}.") from error
        return texts

    def _text(self, record: object) -> str:
        if not isinstance(record, dict):
            raise ValueError("not a JSON object; JSONL has one on each line")
        if self.key not in record:
            raise ValueError(f"no key {self.key!r}, only {list(record)[:20]}; choose one with --text-key")
        text = _as_text(record[self.key], self.key)
        text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
        return text


Chunk = Texts | JsonLines


def _as_text(value: object, key: str) -> str:
    if not isinstance(value, str | None):
        raise ValueError(f"{key!r} holds {type(value).__name__}, not text")
    return value or ""


def _read_jsonl(stream: BinaryIO, path: Path, key: str) -> Iterator[Chunk]:
    line = 1
    while content := stream.read(CHUNK_BYTES):
        if len(rest := stream.readline(MAX_LINE_BYTES)) == MAX_LINE_BYTES:
            line += content.count(b"\n")
            raise ValueError(
                f"line {line} is over {MAX_LINE_BYTES >> 20} MiB long; JSONL has one document on each line"
            )
        content += rest
        yield JsonLines(path, line, content, key)
        line += len(content.splitlines())


def _read_text(stream: BinaryIO, path: Path, key: str) -> Iterator[Chunk]:
    """One document. A long one is cut before a space between two words, where tokenizers cut anyway."""
    reader = io.TextIOWrapper(stream, "utf-8-sig")
    held = ""
    while more := reader.read(CHUNK_BYTES):
        if "\0" in more:
            raise ValueError("it holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
        if held:
            cut = gap.end() if (gap := UP_TO_LAST_WORD_GAP.match(held)) else len(held)
            yield Texts([held[:cut]], ends_document=False)
            held = held[cut:]
        held += more
    yield Texts([held])


def _read_parquet(stream: BinaryIO, path: Path, key: str) -> Iterator[Chunk]:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError as error:
        raise ValueError("Parquet needs pyarrow, which comes with the extra mpcore[parquet]") from error
    file = ParquetFile(stream, pre_buffer=False)
    if key not in file.schema_arrow.names:
        raise ValueError(f"no column {key!r}, only {file.schema_arrow.names}; choose one with --text-key")
    for rows in file.iter_batches(64, columns=[key], use_threads=False):
        yield Texts([_as_text(value, key) for value in rows.column(key).to_pylist()])


READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_jsonl),
    **dict.fromkeys((".txt", ".text", ".md"), _read_text),
    ".parquet": _read_parquet,
}
DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
KNOWN_ENDINGS = f"{', '.join(READERS)}, each also with {', '.join(DECOMPRESSORS)}"


def _format(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def find_files(inputs: Iterable[str]) -> tuple[list[Path], list[Path]]:
    """The files to read, each once and in a fixed order, and those in folders that are passed over."""
    files: dict[Path, Path] = {}
    passed_over = []
    for name in inputs:
        path = typed_path(name)
        found = []
        for match in [path] if path.exists() else _glob(str(path)):
            if match.is_dir():
                for file in _glob(f"{glob.escape(str(match))}/**"):
                    if _format(file) in READERS and not file.name.upper().startswith("README."):
                        found.append(file)
                    elif not file.is_dir():
                        passed_over.append(file)
            elif _format(match) in READERS:
                found.append(match)
            else:
                raise DataError(f"The name of {match} does not show its format. Known endings: {KNOWN_ENDINGS}.")
        if broken := [file for file in found if not file.exists()]:
            raise DataError(f"{broken[0]} is a link to a file that does not exist.")
        if not found:
            raise DataError(f"Found no file to read at {name}. Known endings: {KNOWN_ENDINGS}.")
        files |= {file.resolve(): file for file in found if not file.is_dir()}
    return list(files.values()), list(dict.fromkeys(passed_over))


def _glob(pattern: str) -> list[Path]:
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (Path.glob lists hidden files)


def read_chunks(path: Path, text_key: str) -> Iterator[tuple[Chunk, int]]:
    """Each chunk, with the bytes of the file that were read for it."""
    try:
        with path.open("rb") as file:
            decompress = DECOMPRESSORS.get(path.suffix.lower())
            reported = 0
            for chunk in READERS[_format(path)](decompress(file) if decompress else file, path, text_key):
                yield chunk, file.tell() - reported
                reported = file.tell()
    except UnicodeError as error:
        raise DataError(f"Cannot read {path}: it is not valid UTF-8; save it as that.") from error
    except (OSError, EOFError, ValueError, zlib.error, zstd.ZstdError, lzma.LZMAError) as error:
        raise DataError(f"Cannot read {path}: {error}") from error
