"""FP8 operands in two reads: one for the largest magnitude, and one that scales, casts, pads and transposes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpcore.kernels.fp8 import E4M3, E5M2, SMALLEST_AMAX
from mpcore.kernels.fp8_matmul import ALIGNMENT, Scaled

_BLOCK = 16384  # long, so that few programs contend for the one result
_TILE = (128, 64)
_FORMATS = {E4M3: tl.float8e4nv, E5M2: tl.float8e5}


@triton.jit
def _amax(x: tl.tensor, out: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # Magnitudes order as their bits do, and there a NaN is the largest.
    bits = tl.load(x + at, at < size, other=0).to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    tl.atomic_max(out, tl.max(bits, axis=0), sem="relaxed")


@triton.jit
def _store(out: tl.tensor, tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: int, width: int) -> None:
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(out + rows[:, None].to(tl.int64) * width + columns[None, :], tile, inside)


@triton.jit
def _cast(
    x: tl.tensor,
    amax: tl.tensor,
    codes: tl.tensor,
    transposed: tl.tensor,
    scale_out: tl.tensor,
    height: int,
    width: int,
    padded_height: int,
    padded_width: int,
    FORMAT: tl.constexpr,
    LIMIT: tl.constexpr,
    SMALLEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    peak = tl.load(amax)
    bits = tl.maximum(peak, SMALLEST).to(tl.int32, bitcast=True)
    power = ((bits + 0x1FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    scale = tl.where(peak < float("inf"), power * (1.75 / LIMIT), float("nan"))
    tl.store(scale_out, scale, tl.program_id(0) == 0)

    across = tl.cdiv(padded_width, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tile = tl.load(x + rows[:, None].to(tl.int64) * width + columns[None, :], inside, other=0)
    if x.dtype.element_ty != tl.uint8:
        tile = (tile.to(tl.float32) * tl.div_rn(1.0, scale)).to(FORMAT).to(tl.uint8, bitcast=True)  # it saturates
    if codes is not None:
        _store(codes, tile, rows, columns, padded_height, padded_width)
    if transposed is not None:
        _store(transposed, tl.trans(tile), columns, rows, padded_width, padded_height)


def amax(x: Tensor) -> Tensor:
    out = x.new_zeros((), dtype=torch.int32)
    _amax[(triton.cdiv(x.numel(), _BLOCK),)](x.contiguous(), out, x.numel(), _BLOCK, num_warps=8)
    return out.view(torch.float32)


def to_fp8(x: Tensor, amax: Tensor, dtype: torch.dtype, codes: bool, transposed: bool) -> Scaled:
    height, width = x.shape
    padded = [n + -n % ALIGNMENT for n in x.shape]
    source = (x.view(torch.uint8) if x.dtype == dtype else x).contiguous()
    in_place = codes and x.dtype == dtype and padded == [height, width]  # gathered codes need no second copy
    outputs = [
        x.new_empty(shape, dtype=torch.uint8) if wanted else None
        for shape, wanted in ((padded, codes and not in_place), (padded[::-1], transposed))
    ]
    scale = torch.empty_like(amax)
    constants = (_FORMATS[dtype], torch.finfo(dtype).max, SMALLEST_AMAX, *_TILE)
    tiles = triton.cdiv(padded[0], _TILE[0]) * triton.cdiv(padded[1], _TILE[1])
    tiles = 1 if in_place and not transposed else tiles  # only the scale is left to make
    _cast[(tiles,)](source, amax, *outputs, scale, height, width, *padded, *constants, num_warps=8)
    plain, flipped = (None if out is None else out.view(dtype) for out in outputs)
    return Scaled(source.view(dtype) if in_place else plain, flipped, scale, (height, width))
