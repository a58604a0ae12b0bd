import os
import resource
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from mpcore.data import Loader, load_tokenizer
from mpcore.errors import DataError
from tests.data.helpers import SEQ_LENGTH, counting_source, draw, make_blend, save, train_bpe, write_source

B = 1000  # the first token of source b


@pytest.fixture
def a(tmp_path):
    return counting_source(tmp_path / "a", 20)


@pytest.fixture
def b(tmp_path):
    return counting_source(tmp_path / "b", 3, B)


def test_each_epoch_is_every_whole_sample_once_in_a_new_order(tmp_path):
    prefix = write_source(tmp_path / "x", range(84))  # the 21st sample lacks its last token
    starts, _ = draw(make_blend(prefix), 40)
    assert sorted(starts[:20]) == sorted(starts[20:]) == list(range(0, 80, 4))
    assert starts[:20] != starts[20:]
    assert starts != draw(make_blend(prefix, seed=2), 40)[0]


@pytest.mark.parametrize(("batch_size", "dp_size"), [(1, 1), (6, 2), (7, 3), (2, 4)])
def test_stream_is_the_same_for_any_batch_size_and_layout(a, b, batch_size, dp_size):
    expected, state = draw(make_blend({a: 2, b: 1}), 45, batch_size=45)
    blend, found = make_blend({b: 1, a: 2}), []
    for rank in range(dp_size):
        batches = list(Loader(blend, batch_size, dp_rank=rank, dp_size=dp_size, limit=45))
        assert len(batches) == -(-45 // batch_size) and batches[-1].state == state
        for step, batch in enumerate(batches):
            real = batch.sample_ids >= 0
            assert batch.tokens.shape == batch.labels.shape == (-(-batch_size // dp_size), SEQ_LENGTH)
            assert batch.tokens.dtype == batch.labels.dtype == batch.sample_ids.dtype == np.int64
            assert (batch.labels[real] == batch.tokens[real] + 1).all() and (batch.labels[~real] == -100).all()
            assert (batch.sample_ids[real] // batch_size == step).all()
            found += zip(batch.sample_ids[real], batch.tokens[real, 0], strict=True)
    assert sorted(found) == list(enumerate(expected))


def test_resume_with_a_new_batch_size_continues_the_stream(a, b):
    spec = {a: 0.7, b: 0.3}
    head, state = draw(make_blend(spec), 13)
    resumed = make_blend(spec, state)
    assert head + draw(resumed, 37, batch_size=5)[0] == draw(make_blend(spec), 50)[0]
    assert next(Loader(resumed, 2, dp_rank=0, dp_size=1, limit=2)).sample_ids.tolist() == [13, 14]
    assert resumed.state_dict() == state


def test_each_source_goes_on_through_changes_of_the_blend(a, b):
    starts, state = [], None
    for spec, from_b in (({a: 1, b: 1}, 5), ({a: 1}, 0), ({a: 1, b: 4}, 8), ({a: 0, b: 1}, 10), ({a: 1, b: 1}, 5)):
        blend = make_blend(spec, state)
        assert blend.position == len(starts)
        drawn, state = draw(blend, 10)
        assert sum(start >= B for start in drawn) == from_b
        starts += drawn
    assert [start for start in starts if start < B] == draw(make_blend(a), 22)[0]
    assert [start for start in starts if start >= B] == draw(make_blend(b), 28)[0]


def test_plan_counts_epochs_already_read(a, b):
    blend = make_blend({a: 3, b: 1}, draw(make_blend(a), 10)[1])
    assert blend.describe(40) == [(a, 81, 0.75, 2.0), (b, 13, 0.25, 10 / 3)]
    assert blend.total_samples == 23


@pytest.mark.parametrize("change", [{"seed": 2}, {"seq_length": 5}])
def test_new_seed_or_length_is_refused_for_the_same_source_only(a, b, change):
    _, state = draw(make_blend(a), 3)
    with pytest.raises(DataError, match=f"{a} with {next(iter(change))}"):
        make_blend(a, state, **change)
    assert draw(make_blend(b, state, **change), 4)[0] == draw(make_blend(b, **change), 4)[0]


@pytest.mark.parametrize("length", [81, 300_000])
def test_rewritten_source_is_noticed_by_its_content(tmp_path, length):
    prefix = write_source(tmp_path / "x", np.arange(length))
    blend = make_blend(prefix)
    _, state = draw(blend, 3)
    os.utime(f"{prefix}.bin", (1, 1))
    assert make_blend(prefix, state).position == 3
    assert draw(blend, 3)[1] == state
    write_source(prefix, np.arange(length)[::-1])
    with pytest.raises(DataError, match=f"{prefix} was rewritten after"):
        make_blend(prefix, state)
    with pytest.raises(DataError, match="rewritten while"):
        draw(blend, 3)


def test_moved_source_goes_on(a, tmp_path):
    expected, (head, state) = draw(make_blend(a), 9)[0], draw(make_blend(a), 4)
    for suffix in (".bin", ".idx"):
        Path(a + suffix).rename(tmp_path / f"moved{suffix}")
    moved = make_blend(str(tmp_path / "moved"), state)
    assert moved.position == 4 and head + draw(moved, 5)[0] == expected


def test_tiny_weight_gets_its_share_and_zero_gets_none(a, b):
    starts, _ = draw(make_blend({a: 0.999, b: 0.001, "not/even/opened": 0}), 6000, batch_size=500)
    assert Counter(start for start in starts if start >= B) == {B: 2, B + 4: 2, B + 8: 2}


def test_thousand_sources_keep_their_shares_with_few_open_files(tmp_path):
    weights = np.array([500.0] + [1 + n % 3 for n in range(999)])
    spec = {counting_source(tmp_path / str(n), 3, 100 * n): weight for n, weight in enumerate(weights)}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        starts, _ = draw(make_blend(spec), 2000, batch_size=500)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    counts = np.bincount(np.array(starts) // 100, minlength=1000)
    assert np.abs(counts - 2000 * weights / weights.sum()).max() < 1


def test_impossible_blends_are_refused(a):
    for spec, message in (
        ({}, "above 0"),
        ({a: 0}, "above 0"),
        ({a: -1}, "weight of"),
        ({a: float("nan")}, "weight of"),
        ({a: 1, f"{a}.bin": 1}, "twice"),
    ):
        with pytest.raises(DataError, match=message):
            make_blend(spec)
    with pytest.raises(DataError, match="81 tokens; one sample needs 82"):
        make_blend(a, seq_length=81)


@pytest.mark.parametrize("bad", [100, -1])
def test_id_outside_the_vocabulary_reaches_the_consumer(tmp_path, bad):
    prefix = write_source(tmp_path / "x", [99] * 6 + [bad] + [0] * 6)
    loader = Loader(make_blend(prefix, vocab_size=100), 3, dp_rank=0, dp_size=1)
    for _ in range(2):
        with pytest.raises(DataError, match=f"{prefix} holds token id {bad} at position 6"):
            next(loader)
    loader.close()


def test_close_ends_the_thread_and_the_iteration(a):
    before = set(threading.enumerate())
    loader = Loader(make_blend(a), 4, dp_rank=0, dp_size=1)
    assert next(loader).state["sources"][a]["consumed"] == 4
    loader.close()
    assert set(threading.enumerate()) <= before and list(loader) == []


def test_demo_is_the_standard_library_with_files_held_out():
    train, valid = (
        set(make_blend("demo", validation=held_out).sources[0].tokens().astype("u1").tobytes().split(b"\xff")[:-1])
        for held_out in (False, True)
    )
    assert Path(threading.__file__).read_bytes() in train | valid
    assert not train & valid
    assert sum(map(len, train)) > 2e6 and sum(map(len, valid)) > 5e4


def test_demo_uses_the_given_tokenizer(tmp_path):
    tokenizer = load_tokenizer(save(train_bpe(), tmp_path / "bpe"))
    ids, raw = (make_blend("demo", tokenizer=each, validation=True).sources[0].tokens() for each in (tokenizer, None))
    assert len(ids) < len(raw) and tokenizer.decode(ids) == load_tokenizer("bytes").decode(raw)


def test_data_needs_no_torch():
    code = "import sys, mpcore.data.preprocess, mpcore.cli.preprocess; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
