"""One rank's part of a GPT: its pipeline stages, and its tensor-parallel shard of each."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcore.config import ModelConfig, TrainConfig
from mpcore.config.run import Recompute
from mpcore.kernels import Kernels
from mpcore.models.balance import Balance
from mpcore.models.block import Block, add
from mpcore.models.cache import KVCache
from mpcore.models.context import Blueprint
from mpcore.models.dropout import Dropout
from mpcore.models.norm import Norm
from mpcore.models.positions import Positions, token_shares
from mpcore.models.stages import split_layers
from mpcore.parallel import IGNORED, Axis, ParallelState, VocabParallelEmbedding, sharding, weights
from mpcore.parallel.gathering import shard_weights

_DEFAULTS = TrainConfig()


LossFunction = Callable[[Tensor, Tensor], Tensor]


def check_batch(tokens: Tensor, labels: Tensor | None, sample_ids: Tensor | None, starts: Tensor | None) -> None:
    shapes = [tuple(x.shape) for x in (tokens, labels, starts) if x is not None]
    if tokens.dim() != 2 or len(set(shapes)) > 1:
        raise ValueError(f"tokens, labels and document_starts need the same shape, [batch, sequence], not {shapes}")
    if sample_ids is not None and sample_ids.shape != tokens.shape[:1]:
        raise ValueError(f"{len(tokens)} rows need as many sample_ids, not {tuple(sample_ids.shape)}")


class LearnedPositions(sharding.ShardedModule):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint.state, blueprint.kernels)
        shape = (blueprint.config.max_position_embeddings or 0, blueprint.config.hidden_size)
        piece = sharding.replicated(shape, self.state.tp, self.state.sequence_parallel)
        self.add_parameter("weight", shape, blueprint.dtype, [piece])
        self.set_initialization(blueprint.config.init_std, draw=False)

    def forward(self, positions: Tensor) -> Tensor:
        # Only the padding after a sequence can lie past the table.
        return F.embedding(positions.clamp(max=len(self.weight) - 1), self.current_weight())


class GPT(nn.Module):
    """Every rank of `state` builds one. The initial weights and the dropout masks depend on `seed` alone.

    `seq_length` only balances the pipeline. Pass `initialize=False` where a checkpoint will fill the weights.
    """

    def __init__(
        self,
        config: ModelConfig,
        state: ParallelState,
        *,
        dtype: torch.dtype = torch.float32,
        seed: int = _DEFAULTS.seed,
        seq_length: int = _DEFAULTS.seq_length,
        recompute: Recompute = _DEFAULTS.recompute,
        kernels: Kernels | None = None,
        initialize: bool = True,
    ) -> None:
        super().__init__()
        state.layout.check(config)
        self.config, self.state, self.dtype = config, state, dtype
        tp, pp = state.tp, state.pp
        sharing = self._kv_sharing = max(tp.size // config.num_query_groups, 1)
        kv_replicas = state.subset(tp, [range(start, start + sharing) for start in range(0, tp.size, sharing)])
        tied = state.subset(pp, [sorted({0, pp.size - 1})]) if config.tie_embeddings else Axis()
        self.kernels = kernels or Kernels.select(state.device)
        blueprint = Blueprint(config, state, self.kernels, dtype, seed, recompute, kv_replicas)

        def table() -> VocabParallelEmbedding:
            sizes = (config.vocab_size, config.hidden_size)
            return VocabParallelEmbedding(*sizes, state, replicas=tied, **blueprint.matrix_options())

        # Registered in the order of use, which the optimizer's buckets follow.
        if pp.rank == 0:
            self.embedding = table()
            self.positions = LearnedPositions(blueprint) if config.position_embedding == "learned" else None
            self.embedding_dropout = Dropout(blueprint, "embedding")
        self.chunk_layers = split_layers(config, seq_length, pp.size, state.chunks)[pp.rank :: pp.size]
        self.layers = nn.ModuleDict({str(i): Block(blueprint, i) for chunk in self.chunk_layers for i in chunk})
        if pp.rank == pp.size - 1:
            self.final_norm = Norm(blueprint)
            if not config.tie_embeddings:
                self.output = table()
            elif pp.size > 1:
                self.embedding = table()
        self.balance = Balance(config, state) if config.moe else None
        shard_weights(self, state)
        if initialize:
            weights.initialize(self, state, seed)

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        *,
        sample_ids: Tensor | None = None,
        document_starts: Tensor | None = None,
        loss_function: LossFunction | None = None,
        chunk: int = 0,
        hidden: Tensor | None = None,
        gradient_scale: Callable[[], Tensor] | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """The logits of [batch, sequence] `tokens`; or, given `labels`, the loss summed over those that are not -100.

        Under CP every rank takes whole rows, and returns the logits or the loss of its own part of them.
        The experts' balancing loss needs `labels`, so give your own loss as `loss_function(logits, labels)`.
        Dropout needs `sample_ids`, a number for each row that no other row of the run has.
        A token where `document_starts` is true is at position 0, and attends to nothing before it.
        In a pipeline this runs one `chunk`: all stages but the first take `hidden`, and all but the last return it.
        `gradient_scale` gives the gradient that the loss will get in backward; `output_loss` says why.
        With a `cache`, the tokens follow those that it holds, and only the last one's logits are returned.
        """
        check_batch(tokens, labels, sample_ids, document_starts)
        drops = self.training and bool(self.config.dropout)
        if drops and sample_ids is None:
            raise ValueError("training with dropout needs sample_ids, which key the masks")
        positions = Positions(self.config, self.state, tokens, sample_ids if drops else None, document_starts, cache)
        if self.state.pp.rank == 0 and chunk == 0:
            x = self.embedding(positions.own(tokens, 0).flatten())
            if self.positions is not None:
                x = x + self.positions(positions.own_indices())
            x = self.embedding_dropout(x, positions)
        elif hidden is None:
            raise ValueError("a later pipeline stage needs the hidden state of the one before; use forward_backward")
        else:
            x = hidden

        branch, routings = None, {}
        for index in self.chunk_layers[chunk]:
            x, branch, routings[index] = self.layers[str(index)](x, branch, positions)
        if self.is_last_stage(chunk):
            normed, _ = self.final_norm.after_add(x, branch)
            out = self._predict(normed, labels, positions, loss_function, gradient_scale)
        else:
            out = add(x, branch)
        if self.balance and routings and labels is not None:
            return self.balance.attach(out, routings, labels, gradient_scale)
        return out

    def _predict(
        self,
        x: Tensor,
        labels: Tensor | None,
        positions: Positions,
        loss_function: LossFunction | None,
        gradient_scale: Callable[[], Tensor] | None,
    ) -> Tensor:
        output = self.embedding if self.config.tie_embeddings else self.output
        if positions.cache:
            return output.logits(x.unflatten(0, (positions.rows, -1))[:, -1])
        labels = None if labels is None else positions.own(labels, IGNORED)
        if labels is not None and not loss_function:
            return output.loss(x, labels.flatten(), gradient_scale() if gradient_scale else None)
        logits = output.logits(x).unflatten(0, (positions.rows, -1))[:, : positions.own_length]
        if labels is not None and loss_function:
            return loss_function(logits, labels[:, : positions.own_length]).float()
        return logits

    def is_last_stage(self, chunk: int) -> bool:
        return self.state.pp.rank == self.state.pp.size - 1 and chunk == self.state.chunks - 1

    def empty_hidden(self, tokens: Tensor) -> Tensor:
        """A buffer for what one stage passes to the next."""
        rows = len(tokens) * -(-tokens.shape[1] // token_shares(self.state))
        return torch.empty(rows, self.config.hidden_size, dtype=self.dtype, device=self.state.device)

    def sharded_state_dict(self) -> dict[str, Any]:
        return weights.sharded_state_dict(self, self.state)

    def dtensor_state_dict(self) -> Mapping[str, Tensor]:
        from mpcore.parallel.dtensors import dtensor_state_dict  # DTensor takes most of a second to import

        return dtensor_state_dict(self, self.state, self._kv_sharing)
