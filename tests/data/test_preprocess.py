import bz2
import gzip
import json
import lzma
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from mpcore.cli.preprocess import preprocess
from mpcore.data import Blend, Loader, load_tokenizer, resolve_tokenizer
from mpcore.data.corpus import CHUNK_BYTES, JsonLines, find_files
from mpcore.data.preprocess import write_token_files
from mpcore.data.sources import FileSource
from mpcore.data.workers import parallel_map
from mpcore.errors import DataError
from tests.data.helpers import END, make_blend, save, train_bpe, write_jsonl

TEXTS = ["first\nsecond", "café \u2028 \x85 中文", f" {END} "]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
UNTIDY = b"\xef\xbb\xbf" + JSONL.replace(b"\n", b'\r\n\r\n  \r\n{"text": ""}\r\n{"text": null}\r\n').rstrip()
COPIES = 5 * CHUNK_BYTES // len(UNTIDY)


def run(path, content=None, tokenizer="bytes", **options):
    if content is not None:
        path.write_bytes(content)
    summary = write_token_files([path], str(path.parent / "out"), load_tokenizer(tokenizer), **options)
    return FileSource(summary.prefix).tokens().tolist()


def as_bytes(texts):
    return [byte for text in texts for byte in (*text.encode(), 255)]


def zstd_frames(content):
    return b"".join(pyarrow.compress(part, "zstd", asbytes=True) for part in (content[:20], content[20:]))


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("a.jsonl", bytes),
        ("a.json.gz", gzip.compress),
        ("a.jsonl.zst", zstd_frames),
        ("A.NDJSON.BZ2", bz2.compress),
        ("a.jsonl.xz", lzma.compress),
    ],
)
def test_jsonl_whole_or_cut(tmp_path, name, compress):
    assert run(tmp_path / name, compress(JSONL)) == as_bytes(TEXTS)
    with pytest.raises(DataError, match=name):
        run(tmp_path / name, compress(JSONL)[:-3])


@pytest.mark.parametrize("workers", [1, 4])
def test_untidy_jsonl_gives_the_clean_tokens_in_order(tmp_path, workers):
    content = b"".join(UNTIDY + b'\n{"text": "%d"}\n' % copy for copy in range(COPIES))
    expected = as_bytes(text for copy in range(COPIES) for text in (*TEXTS, str(copy)))
    progress = []
    assert run(tmp_path / "a.jsonl", content, workers=workers, on_progress=lambda *at: progress.append(at)) == expected
    assert len(progress) > 4 and progress[-1] == (len(content), len(expected))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"content": "a"}', "no key 'text'.*content.*--text-key"),
        (b'{"text": "cut he', "not one whole JSON object"),
        (b'{"text": 5}', "'text' holds int"),
        (b'["a"]', "not a JSON object"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"text": "\\ud83d"}', "not valid UTF-8"),
        (b"[" * 100_000, "recursion|JSON object"),
    ],
    ids=range(7),
)
def test_bad_line_is_named_and_nothing_is_written(tmp_path, line, message):
    with pytest.raises(DataError, match=rf"a\.jsonl, line 5: .*({message})"):
        run(tmp_path / "a.jsonl", JSONL + b"\n" + line)
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


@pytest.mark.parametrize("newline", [b"\n", b"\r"])
def test_late_error_names_its_line_and_spares_the_earlier_output(tmp_path, newline):
    run(tmp_path / "a.jsonl", JSONL)
    (tmp_path / "a.jsonl").write_bytes((JSONL * COPIES + b"{").replace(b"\n", newline, 3))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    children = set(multiprocessing.active_children())
    with pytest.raises(DataError, match=f"line {3 * COPIES + 1}:"):
        run(tmp_path / "a.jsonl", workers=2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert set(multiprocessing.active_children()) <= children


@given(st.lists(st.text()), st.booleans())
def test_any_text_survives_jsonl(texts, escaped):
    content = "\n".join(json.dumps({"text": text}, ensure_ascii=escaped) for text in texts).encode()
    assert JsonLines(Path("a"), 1, content, "text").texts == texts


def test_an_endless_line_is_refused_before_it_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("mpcore.data.corpus.MAX_LINE_BYTES", 2**20)
    with pytest.raises(DataError, match=r"a\.jsonl\.gz: line 4 is over 1 MiB"):
        run(tmp_path / "a.jsonl.gz", gzip.compress(JSONL + b"[" * 2**21)[:-8])


def test_any_damage_to_the_tokenizers_record_gives_an_error_or_the_tokenizer(tmp_path, monkeypatch):
    run(tmp_path / "a.jsonl", JSONL, save(train_bpe(), tmp_path / "tokenizer"))
    record, sources = tmp_path / "out.tokenizer.zip", [str(tmp_path / "out")]
    content, files = record.read_bytes(), resolve_tokenizer(None, None, sources).files()
    for at in (*range(50), *range(len(content) - 250, len(content))):
        record.write_bytes(content[:at] + bytes([content[at] ^ 0x81]) + content[at + 1 :])
        try:
            found = resolve_tokenizer(None, None, sources)
        except DataError:
            continue
        assert found is None or found.files().items() <= files.items()
    record.write_bytes(content)
    monkeypatch.setattr("mpcore.data.provenance.MAX_RECORD_BYTES", 10)
    with pytest.raises(DataError, match="unpacks to more than"):
        resolve_tokenizer(None, None, sources)


def test_dead_worker_is_reported():
    with pytest.raises(DataError, match="worker process died"):
        list(parallel_map(os._exit, iter([1, 1]), 1))


def test_text_file_is_one_document(tmp_path):
    assert run(tmp_path / "a.txt", "\ufeffone\r\n\r\ncafé\r\n".encode()) == as_bytes(["one\n\ncafé\n"])
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        with pytest.raises(DataError, match=r"a\.txt.*UTF-8"):
            run(tmp_path / "a.txt", "café".encode(encoding))
    with pytest.raises(DataError, match="no text"):
        run(tmp_path / "a.txt", b"")


def test_long_text_gives_the_ids_of_one_call(tmp_path):
    backend = train_bpe()
    text = json.__doc__ * (3 * CHUNK_BYTES // len(json.__doc__))
    found = run(tmp_path / "a.txt", text.encode(), save(backend, tmp_path / "bpe"), workers=2)
    assert found == [*backend.encode(text).ids, 1]
    sequences, documents_and_one = np.fromfile(tmp_path / "out.idx", "<u8", 2, offset=18)
    assert sequences == 3 and documents_and_one == 2


def test_parquet(tmp_path, monkeypatch):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"body": [*TEXTS, None] * 50, "id": range(200)}), path, row_group_size=70)
    assert run(path, text_key="body") == as_bytes(TEXTS * 50)
    for key, message in (("text", "no column 'text'.*body"), ("id", "holds int")):
        with pytest.raises(DataError, match=message):
            run(path, text_key=key)
    with pytest.raises(DataError, match=r"a\.parquet"):
        run(path, path.read_bytes()[:-9], text_key="body")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match=r"mpcore\[parquet\]"):
        run(path)


def test_added_tokens_beyond_16_bits_survive(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(65_000)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_tokens([f"<{n}>" for n in range(599)])
    backend.add_special_tokens([END])
    corpus = write_jsonl(tmp_path / "a.jsonl", ["w64999 <0> <536> <598>"])
    assert run(corpus, tokenizer=save(backend, tmp_path / "t")) == [64_999, 65_000, 65_536, 65_598, 65_599]
    with pytest.raises(DataError, match="token id 65599 at position 4"):
        list(Loader(make_blend(str(tmp_path / "out"), vocab_size=65_599), 1, dp_rank=0, dp_size=1, limit=1))


def test_folders_and_globs(tmp_path):
    root = tmp_path / "my [語料]"
    for name in ("b.txt", "a/c.jsonl.gz", "a/d.jsonl", "README.md", "e.csv", ".git/f.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    wanted = [root / "a/c.jsonl.gz", root / "a/d.jsonl", root / "b.txt"]
    assert find_files([str(root), str(root / "b.txt")]) == (wanted, [root / "README.md", root / "e.csv"])
    assert find_files([f"{tmp_path}/**/*.jsonl*"]) == (wanted[:2], [])
    (root / "gone.txt").symlink_to("nowhere")
    for name, message in (("*.parquet", "Found no file"), ("e.csv", "show its format"), ("", r"gone\.txt is a link")):
        with pytest.raises(DataError, match=message):
            find_files([str(root / name)])


def test_unusable_output_is_refused(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    for output, message in ((f"{tmp_path}/", "not a folder"), (f"{corpus}/out", "Cannot write")):
        with pytest.raises(DataError, match=message):
            write_token_files([corpus], output, load_tokenizer("bytes"))


def test_command(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "a.jsonl").write_bytes(UNTIDY.replace(b'"text"', b'"body"'))
    app, prefix = typer.Typer(), str(tmp_path / "new" / "[bold]out")
    app.command()(preprocess)
    result = CliRunner().invoke(
        app, [str(tmp_path), "--output", f"{prefix}.bin", "--tokenizer=bytes", "--text-key=body"]
    )
    assert result.exit_code == 0 and "3 document(s) from 1 file(s), skipping 6 empty" in result.output
    assert f"{prefix}.bin" in result.output
    assert FileSource(prefix).tokens().tolist() == as_bytes(TEXTS)


def test_files_named_demo_are_not_the_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prefix = write_token_files([write_jsonl(tmp_path / "a.jsonl", TEXTS)], "demo", load_tokenizer("bytes")).prefix
    for name in (prefix, "demo.bin", "demo"):
        (source,) = Blend(name, seq_length=2, seed=0, tokenizer=None, vocab_size=256).sources
        assert (source.length == len(as_bytes(TEXTS))) == (name != "demo")
