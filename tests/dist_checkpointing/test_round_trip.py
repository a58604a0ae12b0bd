import random
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from mpcore import dist_checkpointing as dc
from mpcore.dist_checkpointing import plan
from mpcore.dist_checkpointing.storage import DTYPES
from mpcore.dist_checkpointing.stores import LocalStore
from tests.dist_checkpointing.helpers import (
    FORMATS,
    Lazy,
    failure_of,
    random_bits,
    random_boxes,
    rank,
    rows_of,
    same_bits,
    shard_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def random_tensors(seed):
    rng = random.Random(seed)
    tensors = {"large": random_bits((rng.randint(900, 1100), rng.randint(500, 700)), torch.int32, seed)}
    for index, dtype in enumerate(list(DTYPES.values()) * 3):
        shape = [rng.choice([0, 1, 1, 2, 3, 5, 7, 8, 12, 16, 29, 40]) for _ in range(rng.randint(0, 4))]
        tensors[f"t{index}"] = random_bits(shape, dtype, seed + index)
    return tensors


def random_shards(tensors, seed):
    """This rank's shards, which are strided views or lazy. Each box is on one or more ranks."""
    rng, shards, world = random.Random(seed), [], dist.get_world_size()
    for key, tensor in tensors.items():
        for box in random_boxes(tensor.shape, rng):
            holders, lazy = rng.sample(range(world), rng.choice([1, 1, world])), rng.random() < 0.3
            if rank() in holders:
                shards.append(shard_of(key, tensor, box, holders.index(rank())))
                shards[-1].data = Lazy(shards[-1].data) if lazy else shards[-1].data
    return shards


def save_randomly(path, format, seed, chunk_bytes):
    state = {"shards": random_shards(random_tensors(seed), seed)}
    with mock.patch.multiple(plan, CHUNK_BYTES=chunk_bytes, ROUND_BYTES=4 * chunk_bytes):
        dc.async_save(state, path, format).result() if seed % 2 else dc.save(state, path, format)


def load_randomly(path, seed):
    expected = random_tensors(seed)
    targets = {key: random_bits(tensor.shape, tensor.dtype, seed=999) for key, tensor in expected.items()}
    shards = random_shards(targets, seed + 100)
    dc.load(shards, path)
    for shard, wanted in zip(shards, random_shards(expected, seed + 100), strict=True):
        assert same_bits(shard.data[...], wanted.data[...]), shard.key


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("seed", "writers", "readers", "chunk_bytes"),
    [(0, 2, 3, 1 << 14), (1, 3, 2, 1 << 16), (2, 4, 1, 1 << 20), (3, 1, 4, 1 << 23), (4, 3, 3, 1 << 23)],
)
def test_any_sharding_loads_on_any_other(ranks, tmp_path, format, seed, writers, readers, chunk_bytes):
    ranks(writers, save_randomly, tmp_path, format, seed, chunk_bytes)
    ranks(readers, load_randomly, tmp_path, seed)
    loaded, expected = dc.load_plain_tensors(tmp_path), random_tensors(seed)
    assert loaded.keys() == expected.keys()
    assert all(same_bits(loaded[key], expected[key]) for key in expected)
    assert dc.open_checkpoint(tmp_path).verify() == []


@pytest.mark.parametrize("format", FORMATS)
def test_every_bf16_pattern_and_true_zeros(tmp_path, format):
    state = {"all": torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16), "zeros": torch.zeros(9, 9)}
    dc.save(state, tmp_path, format)
    loaded = dc.load({key: torch.ones_like(tensor) for key, tensor in state.items()}, tmp_path)
    assert all(same_bits(loaded[key], state[key]) for key in state)


def test_a_torch_optimizer_and_nested_values(tmp_path):
    def build(lr, note):
        model = torch.nn.Linear(3, 2)
        optimizer = torch.optim.Adam(model.parameters(), lr)
        model(torch.rand(3)).sum().backward()
        optimizer.step()
        return {"weight": model.weight, "optimizer": optimizer.state_dict(), "mixed": [model.bias, note], "note": note}

    saved = build(0.5, {"best": float("inf"), "big": 2**70, "text": "é\n", "nothing": None})
    dc.save(saved, tmp_path)
    loaded = dc.load(build(0.1, {"stale": 1}), tmp_path)
    assert loaded["note"] == loaded["mixed"][1] == saved["note"]
    assert loaded["optimizer"]["param_groups"] == saved["optimizer"]["param_groups"]
    torch.testing.assert_close(loaded["optimizer"]["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    assert torch.equal(loaded["weight"], saved["weight"])
    assert loaded["weight"].untyped_storage().resizable()
    assert dc.open_checkpoint(tmp_path).values["mixed"] == {"1": saved["note"]}


def test_views_with_a_conjugate_bit(tmp_path):
    tensor = torch.randn(4, dtype=torch.complex64)
    dc.save({"z": tensor.conj()}, tmp_path)
    assert torch.equal(dc.load_plain_tensors(tmp_path)["z"], tensor.conj())


def test_masters_are_stored_once_and_fill_their_copies(ranks, tmp_path):
    ties = (torch.arange(0x3F80, 0x3F80 + 64, dtype=torch.int32) << 16 | 0x8000).view(torch.float32).reshape(8, 8)

    def state_of(main, copy):
        master = rows_of("w", main)
        master.master = True
        return {"model": dc.ShardedTensor("w", copy, (8, 8), (0, 0), rank()), "optimizer": master}

    def run():
        dc.save(state_of(ties, torch.zeros(8, 8, dtype=torch.bfloat16)), tmp_path)
        return dc.load(state_of(torch.zeros(8, 8), torch.zeros(8, 8, dtype=torch.bfloat16)), tmp_path)

    results = ranks(2, run)
    assert dc.open_checkpoint(tmp_path).tensors == {"w": ((8, 8), torch.float32)}
    assert torch.equal(torch.cat([result["optimizer"] for result in results]), ties)
    for result in results:
        assert result["model"].view(torch.int16).flatten().tolist() == list(range(0x3F81, 0x3F81 + 64))


def test_rounding_keeps_nans_and_infinities():
    bits = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7F800000, 0x7F7FFFFF, -(2**31), -0x407F8000], dtype=torch.int32)
    rounded = dc.to_bfloat16(bits.view(torch.float32)).view(torch.uint16)
    assert rounded.tolist() == [0x7FC0, 0x7FC0, 0x7FC0, 0x7F80, 0x7F80, 0x8000, 0xBF81]


def test_lazy_data_is_touched_in_small_pieces(tmp_path):
    source, target = Lazy(torch.rand(3, 2_500_000)), Lazy(torch.zeros(3, 2_500_000))
    dc.save([dc.ShardedTensor("w", source, source.shape, (0, 0))], tmp_path)
    dc.load([dc.ShardedTensor("w", target, source.shape, (0, 0))], tmp_path)
    assert torch.equal(source.tensor, target.tensor)
    assert max(source.largest, target.largest) <= 1 << 20


def test_missing_unexpected_and_ignored_keys(tmp_path):
    dc.save({"a": torch.ones(2), "b": torch.ones(2), "skip": {"c": torch.ones(2)}, "n": 1}, tmp_path, ignore="skip.*")
    assert set(dc.open_checkpoint(tmp_path).tensors) == {"a", "b"}
    state = {"a": torch.zeros(2), "new": torch.zeros(2), "count": 5}
    assert dc.compare_keys(state, tmp_path) == (["count", "new"], ["b"])
    with pytest.raises(dc.CheckpointError, match="lacks count, new"):
        dc.load(state, tmp_path)
    with pytest.raises(dc.CheckpointError, match="unexpected b"):
        dc.load(state, tmp_path, strict="exact", ignore=["new", "count"])
    assert not state["a"].any()
    loaded = dc.load(state, tmp_path, strict=False)
    assert (loaded["count"], loaded["n"], loaded["a"].tolist(), loaded["new"].tolist()) == (5, 1, [1, 1], [0, 0])


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"other": torch.zeros(4)}, "lacks other"),
        ({"w": torch.zeros(5)}, "rank 1: w is stored with shape (4,), not (5,)"),
        ({"w": torch.zeros(4, dtype=torch.int32)}, "cannot be loaded as torch.int32"),
    ],
)
def test_one_ranks_bad_request_fails_on_all(ranks, tmp_path, wanted, message):
    dc.save({"w": torch.ones(4)}, tmp_path)
    for error in ranks(2, lambda: failure_of(dc.load, wanted if rank() else {"w": torch.zeros(4)}, tmp_path)):
        assert message in str(error)
        assert not isinstance(error, dc.DamagedCheckpointError)


@pytest.mark.parametrize("format", FORMATS)
def test_a_weights_only_load_reads_its_own_share(ranks, tmp_path, format):
    dc.save({"w": torch.ones(2000, 1000), "moment": torch.ones(2000, 1000)}, tmp_path, format)

    def bytes_read():
        source, counts, original = dc.open_checkpoint(tmp_path), Counter(), LocalStore._open

        def counting(self, name, start, size):
            counts[name] += size
            return original(self, name, start, size)

        with mock.patch.object(LocalStore, "_open", counting):
            assert dc.load([rows_of("w", torch.zeros(2000, 1000))], source)[0].all()
        return counts

    for counts in ranks(2, bytes_read):
        assert list(counts) == [dc.open_checkpoint(tmp_path).manifest.tensors["w"].chunks[0].file]
        assert 4e6 <= counts.total() < 4.3e6


def test_any_source_streams_into_a_load():
    class Ramp(dc.Source):
        def __init__(self):
            self.tensors = {"ramp": dc.TensorInfo((100,), torch.float32)}

        def read(self, key, offset, out):
            out.copy_(torch.arange(offset[0], offset[0] + len(out)))

    (loaded,) = dc.load([dc.ShardedTensor("ramp", torch.zeros(3, dtype=torch.float64), (100,), (40,))], Ramp())
    assert loaded.tolist() == [40, 41, 42]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": {"b": object()}}, "a is neither a tensor nor a JSON value"),
        ({"a": torch.empty(2, device="meta")}, "meta tensor"),
        ({"../a": torch.ones(1)}, "cannot name a zarr array"),
        ({"a": torch.ones(1), "a/b": torch.ones(1)}, "cannot name a zarr array"),
        ({"manifest.json": torch.ones(1)}, "cannot name a zarr array"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "overlap"),
        (torch.ones(1), "a dict or a list"),
    ],
)
def test_bad_states_are_refused(tmp_path, state, message):
    with pytest.raises(dc.CheckpointError, match=message):
        dc.save(state, tmp_path / "c")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("format", FORMATS)
def test_gpu_tensors_from_a_side_stream(tmp_path, format):
    with torch.cuda.stream(torch.cuda.Stream()), dc.Saver(format) as saver:
        for step in range(2):
            tensor = torch.rand(3000, 3000, device="cuda").T
            expected = tensor.clone()
            saver.async_save({"w": tensor}, tmp_path / str(step))
            tensor.zero_()
            saver.wait()
            assert torch.equal(dc.load({"w": tensor}, tmp_path / str(step))["w"], expected)
            assert torch.equal(dc.load({"w": tensor.bfloat16()}, tmp_path / str(step))["w"], dc.to_bfloat16(expected))


def test_a_tensor_that_wraps_another(tmp_path):
    dc.save({"w": AsyncCollectiveTensor(torch.arange(4.0))}, tmp_path)
    inner = torch.zeros(4)
    dc.load({"w": AsyncCollectiveTensor(inner)}, tmp_path)
    assert inner.tolist() == [0, 1, 2, 3]


def test_a_tensor_whose_memory_was_freed_is_refused(tmp_path):
    freed = torch.ones(4)[1:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(dc.CheckpointError, match="w: its memory has been freed"):
        dc.save({"w": freed}, tmp_path)


def test_every_nan_becomes_the_same_bf16():
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, 0xFFC00000, 0xFFFFFFFF] * 25).to(torch.int32)  # vectors and a tail
    assert dc.to_bfloat16(nans.view(torch.float32)).view(torch.int16).tolist() == [0x7FC0] * 100
