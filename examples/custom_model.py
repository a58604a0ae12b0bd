"""A model that is no GPT, from the parallel layers: it says whether a bag of words has more even ids than odd.

Each run trains for 30 more steps. The second resumes under another layout:

torchrun --standalone --nproc-per-node 4 examples/custom_model.py runs/bags 2
torchrun --standalone --nproc-per-node 3 examples/custom_model.py runs/bags 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import mpcore
from mpcore import dist_checkpointing as dc

WORDS, WIDTH, BATCH = 50, 32, 96


class Classifier(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.words = mpcore.VocabParallelEmbedding(WORDS, WIDTH, state)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),  # plain modules are replicated over TP
            mpcore.ColumnParallelLinear(WIDTH, 4 * WIDTH, state, bias=True),
            nn.GELU(),
            mpcore.RowParallelLinear(4 * WIDTH, WIDTH, state, bias=True),
        )
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, bags):
        x = self.words(bags).sum(1)
        return self.head(x + self.mlp(x))


def main(folder, tp, steps=30):
    state = mpcore.ParallelState.create(tp, sequence_parallel=False)
    model = Classifier(state).to(state.device)
    optimizer = mpcore.DistributedOptimizer(model, state, mpcore.OptimizerConfig(lr=1e-2))

    def resume(source):
        optimizer.load_state_dict(dc.load(optimizer.sharded_state_dict(), source))  # the weights too
        return source.values["steps"]

    with dc.CheckpointSeries(folder) as checkpoints:
        done = checkpoints.load_latest(resume) or 0
        for step in range(done + 1, done + steps + 1):
            bags = torch.randint(WORDS, (BATCH, 5), generator=torch.Generator().manual_seed(step))
            bags = bags[state.dp.rank :: state.dp.size].to(state.device)
            loss = F.cross_entropy(model(bags), ((bags % 2).sum(1) < 3).long(), reduction="sum")
            (loss / BATCH).backward()  # by the global count, since gradients are summed over DP
            optimizer.step()
        checkpoints.save(step, {"steps": step, **optimizer.sharded_state_dict()})

    if state.world.rank == 0:
        print(f"step {step}: loss {loss.item() / len(bags):.4f}")
    return step, loss.item() / len(bags)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
    torch.distributed.destroy_process_group()
