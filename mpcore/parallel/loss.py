"""The output layer and its cross-entropy, a chunk of tokens at a time, so that the full logits never exist."""

from typing import Any

import torch
from torch import Tensor

from mpcore.labels import IGNORED
from mpcore.parallel.collectives import all_gather
from mpcore.parallel.regions import gather_tokens, sum_terms
from mpcore.parallel.sharding import ShardedModule, Share, WeightGradient


def output_loss(
    x_TH: Tensor, labels_T: Tensor, layer: ShardedModule, share: Share, gradient_scale: Tensor | None
) -> Tensor:
    """The summed loss, on every TP rank.

    Ordinarily backward computes the logits again. A caller that will run `loss.backward(gradient_scale)` can say so
    here, and the gradients are then formed at once, which saves a quarter of this layer's products.
    """
    early = gradient_scale if torch.is_grad_enabled() and layer.gradient_buffer else None
    return _OutputLoss.apply(x_TH, layer.current_weight(), _Chunks(labels_T, layer, share), early)


class _Chunks:
    def __init__(self, labels: Tensor, layer: ShardedModule, share: Share) -> None:
        self.targets, self.scored = labels - share.start, labels != IGNORED
        self.layer, self.width, self.kernels = layer, share.size, layer.kernels

    def run(self, x: Tensor, scale: Tensor | None, grad_weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The loss. Given a `scale`, also the gradient of `x`; that of the weight is added to `grad_weight`."""
        state, weight = self.layer.state, self.layer.current_weight()
        x = gather_tokens(x, state).wait()
        if self.targets.shape != x.shape[:-1] or x.dim() != 2:
            raise ValueError(f"the loss takes [tokens, hidden] and [tokens], not {x.shape} and {self.targets.shape}")
        grad_x = None if scale is None else torch.empty_like(x)
        losses = x.new_empty(len(x), dtype=torch.float32)
        count = -(-len(x) // self.kernels.loss_chunk_tokens)
        size = -(-len(x) // count)
        buffer = x.new_empty(size, len(weight))
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            targets = self.targets[rows]
            logits = torch.mm(x[rows], weight.T, out=buffer[: len(targets)]).detach()
            mine = self.kernels.logit_statistics(logits, targets, self.width)
            log_sums, picked = all_gather(mine[None], state.tp).wait().unbind(1)
            log_sum = log_sums.logsumexp(0)
            losses[rows] = log_sum - picked.sum(0)
            if scale is not None and grad_x is not None:
                self.kernels.logit_gradient_(logits, targets, self.width, log_sum, self.scored[rows] * scale)
                torch.mm(logits, weight, out=grad_x[rows])
                if grad_weight is not None:
                    self.kernels.add_weight_gradient_(grad_weight, logits, x[rows])
        loss = torch.where(self.scored, losses, 0).sum()
        return loss, None if grad_x is None else sum_terms(grad_x, state).wait()


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, chunks: _Chunks, scale: Tensor | None) -> Tensor:
        loss, grad_x = chunks.run(x, scale, None if scale is None else WeightGradient(chunks.layer).total())
        ctx.save_for_backward(x if grad_x is None else grad_x, scale)
        ctx.chunks = chunks
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, scale = ctx.saved_tensors
        if scale is not None:
            torch._assert_async(grad == scale, "the loss's gradient is not the gradient_scale that was promised")
            return saved, None, None, None
        gradient = WeightGradient(ctx.chunks.layer)
        _, grad_x = ctx.chunks.run(saved, grad, gradient.total() if ctx.needs_input_grad[1] else None)
        return grad_x, gradient.for_autograd(), None, None
