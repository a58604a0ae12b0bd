"""Causal attention within each of the documents that are packed into a micro batch."""

from collections.abc import Callable
from functools import cache, cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_BLOCK = 128  # FlexAttention's own
_SMALLEST_FLEX_HEAD = 16


class Documents:
    """All rows as one sequence. `starts_BS` is true at the first token of each row and of each document."""

    def __init__(self, starts_BS: Tensor) -> None:
        self._starts = starts_BS.flatten()
        indices = torch.arange(len(self._starts), device=starts_BS.device)
        self._firsts = (indices * self._starts).cummax(0).values
        self.positions = indices - self._firsts
        self._row_length = starts_BS.shape[1]

    def attend(self, causal: Callable[..., Tensor], q_1THD: Tensor, k_1TGD: Tensor, v_1TGD: Tensor) -> Tensor:
        """Neither path does any work between documents, beyond the blocks on their edges."""
        if q_1THD.is_cuda and q_1THD.shape[-1] >= _SMALLEST_FLEX_HEAD:
            return self.attend_by_blocks(q_1THD, k_1TGD, v_1TGD)
        parts = zip(*(x.split(self._lengths, dim=1) for x in (q_1THD, k_1TGD, v_1TGD)), strict=True)
        return torch.cat([causal(*part) for part in parts], dim=1)

    def attend_by_blocks(self, *qkv: Tensor) -> Tensor:
        """One kernel, whose shapes do not depend on the documents, and no host sync."""
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return _flex_attention()(q, k, v, block_mask=self._block_mask, enable_gqa=True).transpose(1, 2)

    @cached_property
    def _lengths(self) -> list[int]:
        total = len(self._starts)
        if self._starts.untyped_storage().device.type == "meta":  # a dry run takes the longest documents possible
            return [self._row_length] * (total // self._row_length)
        return [stop - start for start, stop in pairwise([*self._starts.nonzero()[:, 0].tolist(), total])]

    @cached_property
    def _block_mask(self) -> "BlockMask":
        """From each block's first and last document, where torch's own builder tests every pair of tokens."""
        from torch.nn.attention.flex_attention import BlockMask

        total = len(self._firsts)
        firsts = F.pad(self._firsts, (0, -total % _BLOCK), value=total)
        earliest, latest = firsts[::_BLOCK, None], firsts[_BLOCK - 1 :: _BLOCK, None]
        keys = torch.arange(len(earliest), device=firsts.device)
        whole = (keys < keys[:, None]) & (keys * _BLOCK >= latest)
        partial = (keys <= keys[:, None]) & (keys >= earliest // _BLOCK) & ~whole
        lists = [x for blocks in (partial, whole) for x in (blocks.sum(1), (~blocks).int().argsort(stable=True))]

        def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (key >= firsts[query])

        counts, indices, whole_counts, whole_indices = (x.int()[None, None] for x in lists)
        return BlockMask.from_kv_blocks(counts, indices, whole_counts, whole_indices, _BLOCK, visible, (total, total))


@cache
def _flex_attention() -> Callable[..., Tensor]:
    """Uncompiled, it would make the whole matrix of scores."""
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, fullgraph=True)
