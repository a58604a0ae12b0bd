"""A model's weights as DTensors, for tools that speak torch's own description of sharding."""

import math

from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from mpcore.parallel.sharding import holdings
from mpcore.parallel.state import ParallelState
from mpcore.parallel.weights import sharded_state_dict


def dtensor_state_dict(model: nn.Module, state: ParallelState, sharing: int = 1) -> dict[str, DTensor]:
    """Views of this pipeline rank's weights, by logical key. Every rank must call it.

    `sharing` is the number of neighbouring TP ranks that hold the same KV heads.
    """
    if state.timeout is None or state.layout.shard_parameters or state.ep.size > 1:
        raise ValueError("DTensors need a process group, no EP and no sharded parameters; use sharded_state_dict")
    meshes: dict[int, DeviceMesh] = {}
    for copies in sorted({1, sharing if sharing < state.tp.size else 1}):
        sizes = (state.pp.size, state.data.size, state.tp.size // copies, copies)
        mesh = init_device_mesh(state.device.type, sizes, mesh_dim_names=("pp", "dp", "tp", "sharing"))
        meshes[copies] = mesh["dp", "tp"] if copies == 1 else mesh["dp", "tp", "sharing"]

    shards, tensors = sharded_state_dict(model, state), {}
    for key, piece in (item for holding in holdings(model, state) for item in holding.pieces.items()):
        copies = piece.replicas.size if piece.replicas.name == "tp" else 1
        mesh = meshes.get(copies, meshes[1])
        split = Replicate() if copies == state.tp.size else Shard(piece.split_dim)
        shape = piece.global_shape
        tensors[key] = DTensor.from_local(
            shards[key].data,
            mesh,
            [Replicate(), split, Replicate()][: mesh.ndim],
            shape=shape,  # type: ignore[arg-type]
            stride=tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))),
        )
    return tensors
