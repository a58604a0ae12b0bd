import json
import os
import tracemalloc

import pytest
import torch
from safetensors.torch import save

from mpcore.errors import CheckpointError
from mpcore.interop.safetensors import SINGLE, open_safetensors

WHOLE = save({"a": torch.ones(2, 3)})


def with_entry(**changes):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]} | changes}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(24)


@pytest.mark.parametrize(
    ("content", "size"),
    [
        *((WHOLE, size) for size in (0, 5, 30, len(WHOLE) - 1)),
        (b"\xff" * 8 + WHOLE[8:], None),
        ((2**31).to_bytes(8, "little") + WHOLE[8:], 2**32),
        (with_entry(shape=[2**40, 2**40]), None),
        (with_entry(shape=[2**38], data_offsets=[0, 2**40]), None),
        (with_entry(data_offsets=[24, 0]), None),
        (with_entry(dtype="F64"), None),
    ],
    ids=range(10),
)
def test_a_cut_oversized_or_inconsistent_header_is_refused_unread(tmp_path, content, size):
    (tmp_path / SINGLE).write_bytes(with_entry())
    assert open_safetensors(tmp_path).tensors["a"].shape == (2, 3)
    (tmp_path / SINGLE).write_bytes(content)
    os.truncate(tmp_path / SINGLE, len(content) if size is None else size)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=SINGLE):
            open_safetensors(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
