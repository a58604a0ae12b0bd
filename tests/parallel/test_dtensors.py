import pytest
import torch
import torch.distributed.checkpoint as dcp

from mpcore import dist_checkpointing as dc
from tests.harness import AWKWARD, Job, assemble, boxes, build

MODEL = AWKWARD | {"attention_bias": True, "mlp_bias": True, "qk_norm": True}


def through_dtensors(layout, folder):
    model, _ = build(Job(MODEL, layout))
    tensors = model.dtensor_state_dict()
    dcp.save(tensors, checkpoint_id=folder / "stock")
    dc.save(tensors, folder / "ours")
    empty, _ = build(Job(MODEL, layout), initialize=False)
    dc.load(empty.dtensor_state_dict(), folder / "stock")
    return {key: tensor.full_tensor().cpu() for key, tensor in tensors.items()}, boxes(empty.sharded_state_dict())


@pytest.mark.parametrize(("world_size", "layout"), [(2, {}), (4, {"tp": 4}), (8, {"tp": 2, "pp": 2})])
def test_dtensors_are_the_logical_weights(ranks, tmp_path, world_size, layout):
    expected = assemble([boxes(build(Job(MODEL))[0].sharded_state_dict())])
    gathered, loaded = zip(*ranks(world_size, through_dtensors, layout, tmp_path), strict=True)
    whole = {key: tensor for rank in gathered for key, tensor in rank.items()}
    for actual in (whole, assemble(loaded), *(dc.load_plain_tensors(tmp_path / name) for name in ("stock", "ours"))):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
