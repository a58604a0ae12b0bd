import errno
import json
import os
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mpcore import dist_checkpointing as dc
from mpcore.dist_checkpointing import stores
from mpcore.dist_checkpointing.manifest import SIZE_LIMIT
from tests.dist_checkpointing.helpers import FORMATS, failure_of, flip_bit, rewrite_manifest, rows_of


def swap(first, second):
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)


DAMAGE = {
    "delete": lambda file, other: file.unlink(),
    "truncate": lambda file, other: os.truncate(file, file.stat().st_size - 1),
    "empty": lambda file, other: file.write_bytes(b""),
    "flip": lambda file, other: flip_bit(file),
    "swap": swap,
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_names_the_tensor_and_the_file_on_all_ranks(ranks, tmp_path, format, damage):
    ranks(2, lambda: dc.save([rows_of("weight", torch.arange(2.0**18).reshape(512, 512))], tmp_path, format))
    other, file = (tmp_path / chunk.file for chunk in dc.open_checkpoint(tmp_path).manifest.tensors["weight"].chunks)
    DAMAGE[damage](file, other)
    for error in ranks(2, lambda: failure_of(dc.load, [rows_of("weight", torch.zeros(512, 512))], tmp_path)):
        assert isinstance(error, dc.DamagedCheckpointError)
        assert "tensor weight" in str(error)
        assert str(other if damage == "swap" else file) in str(error)
    problems = dc.open_checkpoint(tmp_path).verify()
    assert len(problems) == (2 if damage == "swap" else 1)
    assert "tensor weight" in problems[-1]
    assert str(file) in problems[-1]


@pytest.mark.parametrize("format", FORMATS)
def test_every_byte_of_every_file_is_under_a_checksum(tmp_path, format):
    dc.save({"a": torch.rand(3), "b": torch.rand(2, 2), "n": 1}, tmp_path, format, files={"x": b"abc"})
    for file in filter(os.path.isfile, tmp_path.rglob("*")):
        size = file.stat().st_size
        for position in {*range(0, size, 23), size - 1}:
            flip_bit(file, position)
            if file.name == "manifest.json":
                failure_of(dc.open_checkpoint, tmp_path)
            else:
                (problem,) = dc.open_checkpoint(tmp_path).verify()
                assert str(file) in problem
            flip_bit(file, position)


def test_a_partial_read_is_checked_and_a_damaged_attachment_refused(tmp_path):
    dc.save({"w": torch.rand(1000, 1000)}, tmp_path, files={"x": b"abc"})
    flip_bit(tmp_path / "w/c.0.0")
    flip_bit(tmp_path / "files/x")
    source = dc.open_checkpoint(tmp_path)
    source.read("w", (0, 0), torch.empty(10, 10))
    with pytest.raises(dc.DamagedCheckpointError):
        source.read("w", (499, 0), torch.empty(2, 10))
    with pytest.raises(dc.DamagedCheckpointError, match="files/x"):
        source.files["x"]


def test_a_later_version_is_refused_and_is_not_damage(tmp_path):
    dc.save({"w": torch.ones(2)}, tmp_path)
    rewrite_manifest(tmp_path, lambda fields: fields.update(version=2, tensors="of a new kind"))
    error = failure_of(dc.open_checkpoint, tmp_path)
    assert "format version 2" in str(error)
    assert not isinstance(error, dc.DamagedCheckpointError)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields["sizes"].update({"../secret": 1}), "points outside"),
        (lambda fields: fields["sizes"].update({"/absolute": 1}), "points outside"),
        (lambda fields: fields["tensors"].update({"../w": fields["tensors"]["w"]}), "points outside"),
        (lambda fields: fields["tensors"]["w"].update(shape=[2**50]), "inconsistent"),
        (lambda fields: fields["tensors"]["w"].update(shape=[2**50], chunk_shape=[2**50]), "inconsistent"),
        (lambda fields: fields["tensors"]["w"].update(shape=[-2]), "tensors.w.shape"),
    ],
)
def test_an_inconsistent_manifest_is_refused(tmp_path, change, message):
    dc.save({"w": torch.ones(2)}, tmp_path)
    rewrite_manifest(tmp_path, change)
    with pytest.raises(dc.DamagedCheckpointError, match=message):
        dc.open_checkpoint(tmp_path)


def test_an_oversized_or_deep_manifest_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text("[" * 100_000)
    with pytest.raises(dc.DamagedCheckpointError, match="is damaged"):
        dc.open_checkpoint(tmp_path)
    os.truncate(tmp_path / "manifest.json", SIZE_LIMIT + 1)
    with pytest.raises(dc.DamagedCheckpointError, match="over its limit"):
        dc.open_checkpoint(tmp_path)


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**64) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("format", FORMATS)
def test_any_edit_of_the_manifest_gives_an_error_or_the_right_values(tmp_path, format):
    dc.save({"w": torch.arange(6.0).reshape(2, 3)}, tmp_path, format)
    original = (tmp_path / "manifest.json").read_bytes()

    def places(node):
        for name in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, name
            yield from places(node[name])

    @settings(max_examples=300)
    @given(st.integers(0, len(list(places(json.loads(original)))) - 2), JUNK, st.booleans())
    def check(index, junk, delete):
        def change(fields):
            node, name = list(places(fields))[index]
            node.__delitem__(name) if delete else node.__setitem__(name, junk)

        (tmp_path / "manifest.json").write_bytes(original)
        rewrite_manifest(tmp_path, change)
        try:
            source = dc.open_checkpoint(tmp_path)
            source.verify()
            source.read("w", (0, 0), out := torch.zeros(2, 3))
        except dc.CheckpointError:
            return
        assert out.tolist() == [[0, 1, 2], [3, 4, 5]]

    check()


@pytest.mark.parametrize("failures", [2, 100])
def test_io_errors_are_retried_and_are_not_damage(tmp_path, monkeypatch, failures):
    dc.save({"w": torch.ones(2)}, tmp_path)
    source, original = dc.open_checkpoint(tmp_path), stores.LocalStore._open
    errors = [OSError(errno.EIO, "Input/output error")] * failures

    def flaky(*args):
        if errors:
            raise errors.pop()
        return original(*args)

    monkeypatch.setattr(stores, "RETRY_DELAYS_S", (0, 0, 0))
    with mock.patch.object(stores.LocalStore, "_open", flaky):
        if failures == 2:
            assert dc.load_plain_tensors(source)["w"].tolist() == [1, 1]
        else:
            error = failure_of(dc.load_plain_tensors, source)
            assert "Input/output error" in str(error)
            assert not isinstance(error, dc.DamagedCheckpointError)
