from collections import Counter
from statistics import mean

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mpcore import dist_checkpointing as dc
from mpcore.dist_checkpointing.boxes import slices, tiling_flaw
from mpcore.dist_checkpointing.manifest import STORAGES
from mpcore.dist_checkpointing.plan import ROUND_BYTES, ShardInfo, make_plan
from tests.dist_checkpointing.helpers import FORMATS, failure_of, random_boxes, rank
from tests.dist_checkpointing.llama_8b import shards_by_rank


def info(box, shape=(8,), dtype=torch.float32, replica_id=0, key="w"):
    return ShardInfo(key, dtype, shape, box, replica_id, False)


@settings(max_examples=200)
@given(st.lists(st.integers(1, 5), max_size=3), st.randoms(use_true_random=False))
def test_the_tiling_check_agrees_with_counting(shape, rng):
    pieces = [box for box in random_boxes(shape, rng) if rng.random() < 0.9]
    pieces += random_boxes(shape, rng)[: rng.randint(0, 1)]
    boxes = [tuple((part.start, part.stop) for part in piece) for piece in pieces]
    cover = np.zeros(shape, int)
    for box in boxes:
        cover[slices(box, [0] * len(shape))] += 1
    flaw = tiling_flaw(tuple(shape), boxes)
    if (cover == 1).all():
        assert flaw is None
    else:
        first = tuple(np.argwhere(cover != 1)[0].tolist())
        assert flaw == f"shards {'overlap' if cover[first] else 'leave a gap'} at element {first}"


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (info(((5, 8),)), r"gap at element \(4,\)"),
        (info(((3, 8),)), r"overlap at element \(3,\)"),
        (info(((3, 7),)), "overlap"),  # the sizes add up
        (info(((0, 4),)), "rank 0 and rank 1 both give"),
        (info(((4, 9),), shape=(9,)), r"shape \(9,\) and torch.float32 on rank 1"),
        (info(((4, 8),), dtype=torch.int32), "torch.int32 on rank 1"),
    ],
)
def test_inconsistent_shards_are_refused(second, message):
    with pytest.raises(dc.CheckpointError, match=message):
        make_plan([[info(((0, 4),))], [second]], STORAGES["zarr"])


def test_a_gap_fails_on_every_rank_and_writes_nothing(ranks, tmp_path):
    errors = ranks(
        2, lambda: failure_of(dc.save, [dc.ShardedTensor("w", torch.ones(2), (5,), (3 * rank(),))], tmp_path)
    )
    assert [str(error) for error in errors] == ["w: shards leave a gap at element (2,) of shape (5,)"] * 2
    assert not list(tmp_path.iterdir())


def test_a_shard_outside_its_tensor_is_refused():
    with pytest.raises(dc.CheckpointError, match="does not fit"):
        dc.ShardedTensor("w", torch.ones(4), (6,), (3,))
    with pytest.raises(dc.CheckpointError, match="no part 2 of 2"):
        dc.ShardedTensor.from_rank_offsets("w", torch.ones(4), (0, 2, 2))


def test_replicas_share_the_writing():
    shape = (8192, 8192)
    plan = make_plan([[info(((0, 8192),) * 2, shape, replica_id=i)] for i in range(4)], STORAGES["zarr"])
    assert [rank.written_bytes for rank in plan.ranks] == [8192 * 8192] * 4


def test_replicas_may_be_cut_differently():
    shards = [[info(((0, 3),))], [info(((3, 8),))], [info(((0, 5),), replica_id=1)], [info(((5, 8),), replica_id=1)]]
    assert [rank.supplied_bytes for rank in make_plan(shards, STORAGES["zarr"]).ranks] == [12, 20, 0, 0]


@pytest.mark.parametrize("axis", [0, 1])
def test_regular_shards_need_no_communication(axis):
    shape = (6000, 9000)
    ranges = [(i * shape[axis] // 3, (i + 1) * shape[axis] // 3) for i in range(3)]
    boxes = [tuple(part if i == axis else (0, size) for i, size in enumerate(shape)) for part in ranges]
    plan = make_plan([[info(box, shape)] for box in boxes], STORAGES["zarr"])
    assert [(len(rank.rounds), rank.written_bytes) for rank in plan.ranks] == [(1, 6000 * 3000 * 4)] * 3


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", [(1, 1, 1024), (8, 1, 128), (4, 4, 64)])
def test_the_8b_model_on_1024_ranks(layout, format):
    plan = make_plan(shards_by_rank(*layout), STORAGES[format])
    names = [*plan.file_names(), *STORAGES[format].metadata_names(plan.layouts)]
    assert len(names) < 20_000
    assert max(Counter(names).values()) == 1  # one writer for each file
    assert sum(rank.supplied_bytes for rank in plan.ranks) == 12 * 8_030_261_248
    written = [rank.written_bytes for rank in plan.ranks]
    assert max(written) <= 2 * mean(written)
    for round_ in (round_ for own in plan.ranks for round_ in own.rounds):
        for messages in (round_.sends, round_.receives):
            assert sum(size for _, size, _ in messages) <= ROUND_BYTES
