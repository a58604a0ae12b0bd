"""Which tokenizer made the data: the record that lies beside it, and the choice of a run's tokenizer."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from mpcore.data.indexed import DEMO, source_name
from mpcore.data.sources import FileSource
from mpcore.data.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer
from mpcore.errors import DataError

RECORD_SUFFIX = ".tokenizer.zip"
MAX_RECORD_BYTES = 2**28


def write_record(file: BinaryIO, tokenizer: Tokenizer, data_fingerprint: str) -> None:
    """Keep the tokenizer's own files, since a name or a path may mean nothing where the data is used."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = json.dumps({"name": tokenizer.name, "data": data_fingerprint}).encode()
        for name, content in tokenizer.files().items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)


def resolve_tokenizer(setting: str | None, inherited: Tokenizer | None, names: Iterable[str]) -> Tokenizer | None:
    """The first known of `data.tokenizer`, that of `train.init_from` and the sources' own, which must all agree."""
    prefixes = [source_name(name) for name in names]
    known = {"data.tokenizer": load_tokenizer(setting)} if setting else {}
    if inherited:
        known["the checkpoint or train.init_from"] = inherited
    known |= _recorded_tokenizers(prefixes)
    if not known:
        return ByteTokenizer() if DEMO in prefixes else None
    (origin, chosen), *others = known.items()
    for other_origin, other in others:
        if other.files() != chosen.files() and other.fingerprint != chosen.fingerprint:
            raise DataError(
                f"The tokenizer of {origin} ({chosen.name}, {chosen.vocab_size:,} ids) differs from "
                f"that of {other_origin} ({other.name}, {other.vocab_size:,} ids). A run needs one tokenizer."
            )
    return chosen


def _recorded_tokenizers(prefixes: list[str]) -> dict[str, Tokenizer]:
    """Each distinct recorded tokenizer, under the first source that has it."""
    tokenizers, seen = {}, set()
    for prefix in prefixes:
        path = Path(prefix + RECORD_SUFFIX)
        if prefix == DEMO or not path.exists():
            continue
        try:
            with zipfile.ZipFile(path) as archive:
                record = json.loads(archive.comment)
                if sum(entry.file_size for entry in archive.infolist()) > MAX_RECORD_BYTES:
                    raise ValueError(f"it unpacks to more than {MAX_RECORD_BYTES >> 20} MiB")
                checksums = frozenset((entry.filename, entry.CRC) for entry in archive.infolist())
                # Another tool may have rewritten the data since, and then the record says nothing about it.
                if checksums not in seen and record["data"] == FileSource(prefix).fingerprint:
                    seen.add(checksums)
                    files = {name: archive.read(name) for name in archive.namelist()}
                    tokenizers[prefix] = Tokenizer.from_files(record["name"], files)
        except DataError:
            raise
        except Exception as error:  # zipfile meets damage with errors of many kinds
            raise DataError(f"Cannot read {path}: {error}. Delete it to train without this record.") from error
    return tokenizers
