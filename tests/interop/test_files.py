import random
import shutil
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mpcore.dist_checkpointing import TensorInfo
from mpcore.errors import CheckpointError, MpcoreError
from mpcore.interop.files import RawFiles
from tests.interop.helpers import save_transformers, tensors_of
from tests.interop.test_megatron import ITERATION, SAMPLES

SHAPE = (3, 500, 1100)  # larger than one window, with rows longer than a page


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path, numbers = tmp_path_factory.mktemp("raw") / "numbers", torch.arange(torch.Size(SHAPE).numel()).float()
    path.write_bytes(b"odd" + numbers.numpy().tobytes())
    return path, numbers.view(SHAPE)


@given(order=st.permutations(range(3)), strided_out=st.booleans(), data=st.data())
def test_any_box_of_any_view_reads_back(stored, order, strided_out, data):
    view, files = stored[1].permute(order), RawFiles()
    files.add("x", TensorInfo(view.shape, view.dtype), stored[0], 3, view.stride())
    ends = [(st.sampled_from([0, 1, n]) | st.integers(0, n), st.just(n) | st.integers(0, n)) for n in view.shape]
    box = [slice(*sorted(map(data.draw, pair))) for pair in ends]
    expected = view[tuple(box)]
    out = torch.empty(*expected.shape, 1 + strided_out)[..., 0]
    files.read("x", [part.start for part in box], out)
    assert torch.equal(out, expected)


def test_a_file_that_ends_early_is_named(stored):
    files = RawFiles()
    files.add("x", TensorInfo(SHAPE, torch.float32), stored[0], 4)
    with pytest.raises(CheckpointError, match="numbers is cut short"):
        files.read("x", (0, 0, 0), torch.empty(SHAPE))


@pytest.mark.parametrize(
    ("sample", "file"),
    [
        (None, "config.json"),
        (None, "model.safetensors"),
        ("v0_12_zarr_tp2_bf16", f"{ITERATION}/output_layer.weight/.zarray"),
        ("legacy_tp2", f"{ITERATION}/mp_rank_00/model_optim_rng.pt"),
    ],
)
def test_a_changed_byte_gives_a_clear_error_or_tensors_of_the_right_shapes(tmp_path, sample, file):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "in") if sample else save_transformers(tmp_path / "in")
    path, generator = tmp_path / "in" / file, random.Random(0)
    content, shapes = path.read_bytes(), {key: x.shape for key, x in tensors_of(folder).items()}
    for _ in range(100):
        changed = bytearray(content)
        reach = min(len(content), 2000)  # headers, and the directory that ends a zip
        changed[generator.randrange(-reach, reach)] = generator.choice(b'0189-."[ \xff')
        path.write_bytes(changed)
        with suppress(MpcoreError):
            assert {key: x.shape for key, x in tensors_of(folder).items()} == shapes
