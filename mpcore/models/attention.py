"""Grouped-query self-attention, with its heads split over TP, and during attention itself over CP too."""

import torch
from torch import Tensor, nn

from mpcore.models.context import Blueprint
from mpcore.models.norm import Norm
from mpcore.models.positions import Positions
from mpcore.parallel.context import HeadExchange
from mpcore.parallel.linear import ColumnParallelLinear, Part, Remake, RowParallelLinear


class Attention(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        config, state = blueprint.config, blueprint.state
        self.kernels, self.head_size = blueprint.kernels, config.head_size
        self.q_heads = config.num_attention_heads // state.tp.size
        self.kv_heads = max(config.num_query_groups // state.tp.size, 1)
        self.exchange = HeadExchange(self.q_heads, self.kv_heads, state.cp, state.device)
        self.split_sequences = state.cp.size > 1
        q = Part(config.num_attention_heads * config.head_size, alignment=1)
        kv = Part(config.num_query_groups * config.head_size, blueprint.kv_replicas, alignment=1)
        self.qkv = ColumnParallelLinear(
            config.hidden_size,
            {"q": q, "k": kv, "v": kv},
            state,
            bias=config.qkv_bias or config.attention_bias,
            **blueprint.matrix_options(),
        )
        self.qk_norm = config.qk_norm
        if config.qk_norm:
            self.q_norm, self.k_norm = Norm(blueprint, per_head=True), Norm(blueprint, per_head=True)
        self.out = RowParallelLinear(
            q.features,
            config.hidden_size,
            state,
            bias=config.attention_bias,
            alignment=1,
            **blueprint.matrix_options(residual=True),
        )

    def forward(self, x: Tensor, positions: Positions, remake_x: Remake | None = None) -> Tensor:
        qkv = self.qkv(x, remake_x).view(positions.rows, -1, self.q_heads + 2 * self.kv_heads, self.head_size)
        if self.qk_norm:
            q, k, v = qkv.split([self.q_heads, self.kv_heads, self.kv_heads], dim=2)
            qkv = torch.cat([self.q_norm(q), self.k_norm(k), v], dim=2)
        attended = self._attend(self.exchange.to_heads(qkv), positions)
        # The attention kernel keeps its output, so under CP a second copy in the other arrangement is not kept.
        remake = Remake(self.exchange.to_tokens, attended) if self.split_sequences else None
        return self.out(self.exchange.to_tokens(attended), remake)

    def _attend(self, qkv_BSHD: Tensor, positions: Positions) -> Tensor:
        if positions.documents:
            q, k, v = self.kernels.split_heads(qkv_BSHD.flatten(0, 1)[None], positions.rotation, self.exchange.kv_heads)
            return positions.documents.attend(self.kernels.attention, q, k, v)[0].unflatten(0, (positions.rows, -1))
        q, k, v = self.kernels.split_heads(qkv_BSHD, positions.rotation, self.exchange.kv_heads)
        if positions.cache:
            k, v = positions.cache.extend(self, k, v)
        return self.kernels.attention(q, k, v)
