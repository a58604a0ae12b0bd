"""Grouped-query self-attention, with its heads split over TP."""

import torch
from torch import Tensor, nn

from mpcore.models.context import Blueprint, Positions
from mpcore.models.norm import Norm
from mpcore.parallel.linear import ColumnParallelLinear, Part, Remake, RowParallelLinear


class Attention(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        config, state = blueprint.config, blueprint.state
        self.kernels, self.head_size = blueprint.kernels, config.head_size
        self.q_heads = config.num_attention_heads // state.tp.size
        self.kv_heads = max(config.num_query_groups // state.tp.size, 1)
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
        qkv = self.qkv(x, remake_x).view(-1, len(positions.indices), self.q_heads + 2 * self.kv_heads, self.head_size)
        if self.qk_norm:
            q, k, v = qkv.split([self.q_heads, self.kv_heads, self.kv_heads], dim=2)
            qkv = torch.cat([self.q_norm(q), self.k_norm(k), v], dim=2)
        q, k, v = self.kernels.split_heads(qkv, positions.rotation, self.kv_heads)
        if positions.cache:
            k, v = positions.cache.extend(self, k, v)
        return self.out(self.kernels.attention(q, k, v).reshape(-1, self.q_heads * self.head_size))
