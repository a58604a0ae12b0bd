"""A table of the vocabulary, split by rows over TP. It serves as the input embedding and as the output layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcore.kernels import Kernels
from mpcore.labels import IGNORED
from mpcore.parallel.collectives import all_gather
from mpcore.parallel.linear import linear
from mpcore.parallel.loss import output_loss
from mpcore.parallel.products import Products
from mpcore.parallel.regions import gather_tokens, sum_terms
from mpcore.parallel.sharding import Piece, ShardedModule, WeightGradient, share_of
from mpcore.parallel.state import Axis, ParallelState

_VOCABULARY_ALIGNMENT = 64


class VocabParallelEmbedding(ShardedModule):
    """Any vocabulary size works at any TP. `replicas` are the pipeline ranks that hold a tied copy."""

    shardable = True

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        state: ParallelState,
        *,
        dtype: torch.dtype | None = None,
        init_std: float = 0.02,
        initialize: bool = True,
        replicas: Axis | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        super().__init__(state, kernels)
        self.vocab_size = vocab_size
        self.share = share_of(vocab_size, state.tp.size, state.tp.rank, _VOCABULARY_ALIGNMENT)
        start, size, rows = self.share
        piece = Piece((vocab_size, hidden_size), (start, 0), (size, hidden_size), (0, 0), replicas or Axis())
        self.add_parameter("weight", (rows, hidden_size), dtype, [piece])
        self.set_initialization(init_std, draw=initialize)

    def forward(self, tokens: Tensor) -> Tensor:
        self._check_ids(tokens)
        return _Lookup.apply(tokens, self.current_weight(), self)

    def logits(self, x: Tensor) -> Tensor:
        """The logits of the whole vocabulary, on every TP rank. `loss` needs far less memory."""
        return _GatherVocabulary.apply(linear(x, Products(self, "input")), self)

    def loss(self, x_TH: Tensor, labels_T: Tensor, gradient_scale: Tensor | None = None) -> Tensor:
        """The cross-entropy summed over the tokens whose label is not -100. See `output_loss`."""
        self._check_ids(torch.where(labels_T == IGNORED, 0, labels_T))
        return output_loss(x_TH, labels_T, self, self.share, gradient_scale)

    def _check_ids(self, ids: Tensor) -> None:
        # Otherwise each rank would take a stray id for another's, and go on. This does not make the host wait.
        known = ((ids >= 0) & (ids < self.vocab_size)).all()
        torch._assert_async(known, f"a token id is outside the vocabulary of {self.vocab_size}")


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, layer: VocabParallelEmbedding) -> Tensor:
        rows = tokens - layer.share.start
        foreign = ((rows < 0) | (rows >= layer.share.size)).unsqueeze(-1)
        # Wrapped, not clamped: backward's atomic adds of zeros would all queue for one row.
        rows = rows % len(weight)
        ctx.save_for_backward(rows, foreign)
        ctx.layer = layer
        return sum_terms(F.embedding(rows, weight).masked_fill_(foreign, 0), layer.state).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        rows, foreign = ctx.saved_tensors
        layer = ctx.layer
        grad = gather_tokens(grad, layer.state).wait().masked_fill(foreign, 0)
        gradient = WeightGradient(layer)
        gradient.total().index_add_(0, rows.flatten(), grad.reshape(-1, grad.shape[-1]).float())
        return None, gradient.for_autograd(), None


class _GatherVocabulary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, layer: VocabParallelEmbedding) -> Tensor:
        ctx.share, tp = layer.share, layer.state.tp
        parts = all_gather(logits[None], tp).wait()
        return torch.cat([parts[r, ..., : share_of(layer.vocab_size, tp.size, r).size] for r in range(tp.size)], dim=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        start, size, padded_size = ctx.share
        return F.pad(grad[..., start : start + size], (0, padded_size - size)), None
