"""Other programs read what we write, and we read what stock DCP writes."""

import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import torch
import torch.distributed.checkpoint as dcp
import zarr
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from mpcore import dist_checkpointing as dc
from mpcore.dist_checkpointing.storage import DTYPES
from tests.dist_checkpointing.helpers import FORMATS, failure_of, flip_bit, random_bits, rank, same_bits, shard_of

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:torch.distributed is disabled")
VALUES = {"step": 7, "config": {"betas": [0.9, 0.95], "groups": [{"lr": 0.1}, {"lr": 0.2}], "name": None}}


def examples():
    tensors = {name: random_bits((5, 3), dtype) for name, dtype in DTYPES.items()}
    return tensors | {
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
        "nested/name": torch.ones(2),
        "layers.0.weight": random_bits((2003, 1100), torch.float32),  # two chunks, of which the second is short
    }


def save_unevenly(path, format):
    shards = []
    for key, tensor in examples().items():
        cut = len(tensor) // 3 if tensor.ndim else 0
        rows = (slice(cut, None) if rank() else slice(0, cut),)[: tensor.ndim]
        shards.append(shard_of(key, tensor, (*rows, *[slice(0, None)] * (tensor.ndim - 1)), rank() * (not tensor.ndim)))
    dc.save({"shards": shards, **VALUES}, path, format, files={"notes/a.txt": b"hello"})


def test_zarr_and_tensorstore_open_our_arrays(ranks, tmp_path):
    ranks(2, save_unevenly, tmp_path, "zarr")
    group = zarr.open_group(tmp_path, mode="r")
    assert (group["bfloat16"].dtype, group["bfloat16"].attrs["torch_dtype"]) == (np.int16, "bfloat16")
    assert group["float32"].dtype == np.float32
    for key, tensor in examples().items():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{tmp_path}/{key}"}}
        for array in (group[key][...], tensorstore.open(spec).result().read().result()):
            assert same_bits(torch.from_numpy(np.array(array)).view(tensor.dtype), tensor), key


def test_stock_dcp_reads_our_torch_storage(ranks, tmp_path):
    ranks(2, save_unevenly, tmp_path / "c", "torch")
    expected = examples()
    state = {key: torch.empty_like(tensor) for key, tensor in expected.items()}
    state |= {"step": 0, "config": {"betas": [], "groups": [{"lr": 0}, {"lr": 0}], "name": ""}}
    dcp.load(state, checkpoint_id=tmp_path / "c")
    dcp_to_torch_save(tmp_path / "c", tmp_path / "whole.pt")
    for loaded in (state, torch.load(tmp_path / "whole.pt")):
        assert all(same_bits(loaded[key], expected[key]) for key in expected)
        assert {key: loaded[key] for key in VALUES} == VALUES
    for place in dcp.FileSystemReader(tmp_path / "c").read_metadata().storage_data.values():
        blob = (tmp_path / "c" / place.relative_path).read_bytes()[place.offset :][: place.length]
        assert zipfile.ZipFile(io.BytesIO(blob)).testzip() is None


def test_we_read_stock_dcp_on_another_sharding(ranks, tmp_path):
    large = random_bits((2100, 2100), torch.float32)

    def save():
        sharded = distribute_tensor(large, init_device_mesh("cpu", (2,)), [Shard(1)], src_data_rank=None)
        dcp.save(
            {"large": sharded, "transposed": large[:9, :7].clone().T, **examples(), **VALUES}, checkpoint_id=tmp_path
        )

    ranks(2, save)
    source = dc.open_checkpoint(tmp_path)
    expected = {"large": large, "transposed": large[:9, :7].T, **examples()}
    loaded = dc.load_plain_tensors(source)
    assert loaded.keys() == expected.keys()
    assert all(same_bits(loaded[key], expected[key]) for key in expected)
    assert source.values == VALUES
    source.read("large", (5, 1000), box := torch.empty(2000, 100))
    assert same_bits(box, large[5:2005, 1000:1100])


def test_damage_in_stock_dcp_is_found(tmp_path):
    dcp.save({"w": torch.rand(100, 100)}, checkpoint_id=tmp_path)
    flip_bit(tmp_path / "__0_0.distcp")
    with pytest.raises(dc.DamagedCheckpointError, match=r"tensor w in .*__0_0.distcp"):
        dc.load_plain_tensors(tmp_path)
    assert len(dc.open_checkpoint(tmp_path).verify()) == 1
    (tmp_path / ".metadata").write_bytes((tmp_path / ".metadata").read_bytes()[:-30])
    with pytest.raises(dc.DamagedCheckpointError, match="metadata is damaged"):
        dc.open_checkpoint(tmp_path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_that_a_pickle_names_is_run(tmp_path):
    folder, mark = tmp_path / "c", tmp_path / "ran"
    dcp.save({"w": torch.ones(2), "object": Touch(mark)}, checkpoint_id=folder)
    metadata = dcp.FileSystemReader(folder).read_metadata()
    metadata.storage_meta = Touch(mark)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    loaded = dc.load({"w": torch.zeros(2), "object": None}, folder)
    assert loaded["w"].tolist() == [1, 1]
    assert loaded["object"].args[-1].args[-1] == "ran"  # the path is there to see, as a record
    assert not mark.exists()


def build_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 3))


def sharded_model(seed, kind):
    model = build_model(seed)
    if kind == "fsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if kind == "hsdp":
        return fully_shard(model, mesh=mesh)
    parallelize_module(model, mesh["inner"], {"0": ColwiseParallel()})
    return fully_shard(model, mesh=mesh["outer"])


@pytest.mark.parametrize(
    ("saved", "loaded", "format"), [("hsdp", "fsdp", "zarr"), ("fsdp", "tp", "torch"), ("tp", "hsdp", "zarr")]
)
def test_fsdp2_loads_on_another_mesh(ranks, tmp_path, saved, loaded, format):
    def run():
        dc.save(sharded_model(0, saved).state_dict(), tmp_path, format)
        model = sharded_model(1, loaded)
        dc.load(model.state_dict(), tmp_path)
        return {key: tensor.full_tensor() for key, tensor in model.state_dict().items()}

    for result in (*ranks(4, run), dc.load_plain_tensors(tmp_path)):
        torch.testing.assert_close(result, dict(build_model(0).state_dict()), rtol=0, atol=0)


def test_a_partial_dtensor_is_refused(ranks, tmp_path):
    def run():
        mesh = init_device_mesh("cpu", (1, 2))
        return failure_of(dc.save, {"g": DTensor.from_local(torch.ones(2), mesh, [Replicate(), Partial()])}, tmp_path)

    assert all("g: redistribute" in str(error) for error in ranks(2, run))


@pytest.mark.parametrize("format", FORMATS)
def test_checkpoints_of_format_version_1_still_open(format):
    source = dc.open_checkpoint(Path(__file__).parent / "version_1" / format)
    expected = {"layers.0.w": torch.arange(12.0).reshape(3, 4), "norm": torch.tensor([1.0, -0.0]).bfloat16()}
    loaded = dc.load_plain_tensors(source)
    assert loaded.keys() == expected.keys()
    assert all(same_bits(loaded[key], expected[key]) for key in expected)
    assert (source.values, dict(source.files), source.verify()) == ({"step": 7}, {"notes/a.txt": b"hello"}, [])
