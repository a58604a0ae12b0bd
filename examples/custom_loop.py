"""Your own loop, data and loss, under TP 2 x PP 2 x DP: a GPT learns to reverse strings of digits.

torchrun --standalone --nproc-per-node 8 examples/custom_loop.py
"""

import torch
import torch.nn.functional as F

from mpcore import GPT, DistributedOptimizer, ModelConfig, OptimizerConfig, ParallelState, forward_backward

DIGITS, SEPARATOR, BATCH = 3, 10, 64


def batch_of(step):
    digits = torch.randint(10, (BATCH, DIGITS), generator=torch.Generator().manual_seed(step))
    text = torch.cat([digits, torch.full((BATCH, 1), SEPARATOR), digits.flip(1)], dim=1)
    labels = text[:, 1:].clone()
    labels[:, :DIGITS] = -100  # only the answer is scored
    return text[:, :-1], labels


def smoothed_loss(logits, labels):
    """A micro batch's sum. `forward_backward` divides by the count of scored labels on all ranks."""
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum", label_smoothing=0.02)


def main(steps=60):
    state = ParallelState.create(tp=2, pp=2)  # the ranks left over are data parallel
    config = ModelConfig(num_layers=2, hidden_size=64, num_attention_heads=4, vocab_size=11, init_std=0.05)
    model = GPT(config, state, dtype=torch.bfloat16)
    optimizer = DistributedOptimizer(model, state, OptimizerConfig(lr=3e-3))

    for step in range(1, steps + 1):
        tokens, labels = (rows[state.dp.rank :: state.dp.size] for rows in batch_of(step))
        loss = forward_backward(model, tokens, labels, optimizer, micro_batch_size=16, loss_function=smoothed_loss)
        norm = optimizer.step()
        if state.world.rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}, gradient norm {norm:.3f}")
    return loss.item()


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
