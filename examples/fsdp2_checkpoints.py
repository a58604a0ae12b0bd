"""`dist_checkpointing` alone, in a plain FSDP2 program. Each run trains for 10 more steps, on any number of ranks:

torchrun --standalone --nproc-per-node 2 examples/fsdp2_checkpoints.py runs/fsdp2
torchrun --standalone --nproc-per-node 3 examples/fsdp2_checkpoints.py runs/fsdp2
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from mpcore import dist_checkpointing as dc


def main(path, device, steps=10):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)).to(device)
    fully_shard(model, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def state(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    done = 0
    if Path(path).exists():
        loaded = dc.load(state(0), path)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        done = loaded["step"]

    for step in range(done + 1, done + steps + 1):
        x = torch.randn(24, 16, generator=torch.Generator().manual_seed(step)).to(device)
        x = x.chunk(dist.get_world_size())[dist.get_rank()]
        (model(x) - x.flip(1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dc.save(state(step), path, overwrite=True)  # atomic: a crash leaves the old checkpoint or the new one
    if dist.get_rank() == 0:
        print(f"saved step {step}")


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    main(sys.argv[1], "cuda" if torch.cuda.is_available() else "cpu")
    dist.destroy_process_group()
