"""One rank's part of a GPT: its pipeline stages, and its tensor-parallel shard of each."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcore.config import ModelConfig, TrainConfig
from mpcore.config.run import Recompute
from mpcore.dist_checkpointing import ShardedTensor
from mpcore.kernels import Kernels
from mpcore.models.block import Block, add
from mpcore.models.cache import KVCache
from mpcore.models.context import Blueprint, Positions
from mpcore.models.dropout import Dropout
from mpcore.models.norm import Norm
from mpcore.models.rotary import rotation
from mpcore.models.stages import split_layers
from mpcore.parallel import IGNORED, Axis, ParallelState, VocabParallelEmbedding, sharding
from mpcore.parallel.regions import own_tokens

_DEFAULTS = TrainConfig()


def check_batch(tokens: Tensor, labels: Tensor | None, sample_ids: Tensor | None) -> None:
    if tokens.dim() != 2 or (labels is not None and labels.shape != tokens.shape):
        shapes = [tuple(x.shape) for x in (tokens, labels) if x is not None]
        raise ValueError(f"tokens and labels need the same shape, [batch, sequence]; these have {shapes}")
    if sample_ids is not None and sample_ids.shape != tokens.shape[:1]:
        raise ValueError(f"{len(tokens)} rows need as many sample_ids, not {tuple(sample_ids.shape)}")


class LearnedPositions(sharding.ShardedModule):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint.state)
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
            return VocabParallelEmbedding(
                *sizes, state, replicas=tied, kernels=self.kernels, **blueprint.matrix_options()
            )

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
        if initialize:
            sharding.initialize(self, state, seed)

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        *,
        sample_ids: Tensor | None = None,
        chunk: int = 0,
        hidden: Tensor | None = None,
        gradient_scale: Callable[[], Tensor] | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """The logits of [batch, sequence] `tokens`; or, given `labels`, the loss summed over those that are not -100.

        In a pipeline this runs one `chunk`: all stages but the first take `hidden`, and all but the last return it.
        Dropout needs `sample_ids`, a number for each row that no other row of the run has.
        `gradient_scale` gives the gradient that the loss will get in backward; `output_loss` says why.
        With a `cache`, the tokens follow those that it holds, and only the last one's logits are returned.
        """
        check_batch(tokens, labels, sample_ids)
        batch, length = tokens.shape
        start = cache.advance(length) if cache else 0
        self.config.check_sequence_length(start + length)
        padded = self._padded(length)
        positions = self._positions(start, length, sample_ids, cache)
        if self.state.pp.rank == 0 and chunk == 0:
            x = self.embedding(F.pad(tokens, (0, padded - length)).flatten())
            if self.positions is not None:
                x = x + self.positions(own_tokens(positions.indices.repeat(batch), self.state))
            x = self.embedding_dropout(x, positions)
        elif hidden is None:
            raise ValueError("a later pipeline stage needs the hidden state of the one before; use forward_backward")
        else:
            x = hidden

        branch = None
        for index in self.chunk_layers[chunk]:
            x, branch = self.layers[str(index)](x, branch, positions)
        if not self.is_last_stage(chunk):
            return add(x, branch)

        x, _ = self.final_norm.after_add(x, branch)
        output = self.embedding if self.config.tie_embeddings else self.output
        if cache:
            return output.logits(x.view(batch, length, -1)[:, -1])
        if labels is None:
            return output.logits(x).view(batch, padded, -1)[:, :length]
        labels = F.pad(labels, (0, padded - length), value=IGNORED).flatten()
        return output.loss(x, labels, gradient_scale() if gradient_scale else None)

    def is_last_stage(self, chunk: int) -> bool:
        return self.state.pp.rank == self.state.pp.size - 1 and chunk == self.state.chunks - 1

    def empty_hidden(self, tokens: Tensor) -> Tensor:
        """A buffer for what one stage passes to the next."""
        rows = len(tokens) * self._padded(tokens.shape[1]) // self._token_shares
        return torch.empty(rows, self.config.hidden_size, dtype=self.dtype, device=self.state.device)

    def sharded_state_dict(self) -> dict[str, ShardedTensor]:
        return sharding.sharded_state_dict(self, self.state)

    def dtensor_state_dict(self) -> Mapping[str, Tensor]:
        from mpcore.parallel.dtensors import dtensor_state_dict  # DTensor takes most of a second to import

        return dtensor_state_dict(self, self.state, self._kv_sharing)

    @property
    def _token_shares(self) -> int:
        return self.state.tp.size if self.state.sequence_parallel else 1

    def _padded(self, length: int) -> int:
        """Sequence parallelism needs equal shares. Attention is causal, so tokens added at the end change nothing."""
        return length + -length % self._token_shares

    def _positions(self, start: int, length: int, sample_ids: Tensor | None, cache: KVCache | None) -> Positions:
        if cache and self.state.layout.least_ranks > 1:
            raise ValueError("a KV cache needs the whole model on one rank")
        positions = torch.arange(start, start + self._padded(length), device=self.state.device)
        angles = rotation(self.config, positions, start + length) if self.config.position_embedding == "rope" else None
        token_ids = None
        if self.training and self.config.dropout:
            if sample_ids is None:
                raise ValueError("training with dropout needs sample_ids, which key the masks")
            token_ids = own_tokens(((sample_ids[:, None] << 24) + positions).flatten(), self.state)
        return Positions(positions, angles, token_ids, cache)
