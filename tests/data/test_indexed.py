import io
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpcore.data import Loader
from mpcore.data.indexed import document_starts, write_index
from mpcore.data.sources import FileSource
from mpcore.errors import DataError
from tests.data.helpers import MEGATRON, make_blend, write_source

SAMPLES = ["uint16_text_document", "int32_text_sentence"]


def expected(name):
    record = json.loads((MEGATRON / f"{name}.json").read_text())
    return record, [sequence for document in record["documents"] for sequence in document]


def with_index(folder, edit):
    shutil.copy(MEGATRON / f"{SAMPLES[0]}.bin", folder / "x.bin")
    (folder / "x.idx").write_bytes(edit((MEGATRON / f"{SAMPLES[0]}.idx").read_bytes()))
    return str(folder / "x")


def put(at, value):
    return lambda index: index[:at] + value + index[at + len(value) :]


@pytest.mark.parametrize("name", SAMPLES)
def test_reads_megatrons_files(name):
    assert FileSource(str(MEGATRON / name)).tokens().tolist() == np.concatenate(expected(name)[1]).tolist()


@pytest.mark.parametrize("name", SAMPLES)
def test_writes_the_index_that_megatron_wrote(name):
    record, sequences = expected(name)
    ends = np.isin(np.arange(len(sequences)) + 1, record["document_indices"])
    written = io.BytesIO()
    write_index(written, np.dtype(record["dtype"]), np.array([len(sequence) for sequence in sequences]), ends)
    assert written.getvalue() == (MEGATRON / f"{name}.idx").read_bytes()


@given(
    documents=st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=3), min_size=1, max_size=40),
    dtype=st.sampled_from(["<u2", "<i4"]),
    ends=st.tuples(st.floats(0, 1), st.floats(0, 1)),
)
def test_any_index_gives_its_tokens_and_its_documents(tmp_path_factory, documents, dtype, ends):
    """A document is a list of sequence lengths; some are empty."""
    prefix, lengths = tmp_path_factory.mktemp("any") / "x", np.concatenate([*documents, [1]])
    last = [number == len(document) for document in documents for number in range(1, len(document) + 1)]
    tokens = np.arange(lengths.sum(), dtype=dtype)
    tokens.tofile(f"{prefix}.bin")
    with Path(f"{prefix}.idx").open("wb") as index:
        write_index(index, tokens.dtype, lengths, np.array([*last, True]))
    assert FileSource(str(prefix)).tokens().tolist() == tokens.tolist()
    start, stop = sorted(round(end * len(tokens)) for end in ends)
    starts = {0, *np.cumsum([sum(document) for document in documents]).tolist()}
    assert document_starts(str(prefix), start, stop).tolist() == sorted(starts & set(range(start, stop)))


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
def test_prefix_may_be_typed_with_a_suffix(tmp_path, suffix):
    prefix = write_source(tmp_path / "my 語料 v1.2", range(9))
    assert make_blend(prefix + suffix).describe(4) == [(prefix, 9, 1.0, 2.0)]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index: b"", "header"),
        (lambda index: index[:-1], "cut"),
        (put(0, b"TNTIDX"), "header"),
        (put(9, b"\2"), "version 2"),
        (put(17, b"\6"), "token type 6"),
        (put(17, b"\4"), "disagree"),
        (put(18, struct.pack("<Q", 2**63)), "cut"),
        (put(34, struct.pack("<i", -5)), "disagree"),
        (lambda index: index[:18] + struct.pack("<QQq", 0, 1, 0), "no documents"),
    ],
)
def test_damaged_index_is_refused(tmp_path, edit, message):
    with pytest.raises(DataError, match=rf"x\.idx.*{message}"):
        FileSource(with_index(tmp_path, edit))


def test_cut_or_missing_tokens_are_refused(tmp_path):
    prefix = write_source(tmp_path / "x", range(9))
    Path(f"{prefix}.bin").write_bytes(bytes(32))
    with pytest.raises(DataError, match=r"x\.bin has 32 bytes.*36"):
        FileSource(prefix)
    with pytest.raises(DataError, match=r"typo\.bin.*mpcore preprocess"):
        FileSource(str(tmp_path / "typo"))


@settings(max_examples=300)
@given(at=st.integers(0, 161), value=st.binary(min_size=1, max_size=8), keep=st.none() | st.integers(0, 161))
def test_any_damage_gives_an_error_or_the_right_tokens(tmp_path_factory, at, value, keep):
    prefix = with_index(tmp_path_factory.mktemp("damaged"), lambda index: put(at, value)(index)[:keep])
    try:
        tokens = FileSource(prefix).tokens()
        assert set(document_starts(prefix, 2, len(tokens))) <= set(range(2, len(tokens)))
    except DataError as error:
        assert "x.idx" in str(error)
    else:
        assert tokens.tolist() == np.concatenate(expected(SAMPLES[0])[1]).tolist()


def test_marks_beyond_four_billion_tokens_read_back(tmp_path, monkeypatch):
    lengths = np.array([2**30] * 4 + [1001])
    marks = {2**31 - 1: 11, 2**31: 12, 2**32 - 1: 13, 2**32: 14, 2**32 + 1000: 15}
    with (tmp_path / "x.bin").open("wb") as tokens, (tmp_path / "x.idx").open("wb") as index:
        for position, mark in marks.items():
            tokens.seek(2 * position)
            tokens.write(struct.pack("<H", mark))
        write_index(index, np.dtype("<u2"), lengths, np.ones(5, bool))
    blend = make_blend(str(tmp_path / "x"), seq_length=1)
    assert blend.total_samples == 2**32 + 1000
    monkeypatch.setattr("mpcore.data.blend.shuffle", lambda *_: np.array(list(marks)) - 1)
    [batch] = Loader(blend, 5, dp_rank=0, dp_size=1, limit=5)
    assert batch.labels[:, 0].tolist() == list(marks.values())
