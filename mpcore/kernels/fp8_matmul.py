"""The operands and the products of FP8 training."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcore.kernels.fp8 import SMALLEST_AMAX, cast

ALIGNMENT = 16


class Scaled(NamedTuple):
    """A matrix in FP8. Hopper sums only along rows, so a product needs either the codes or a transposed copy.

    Both are contiguous, and padded with zeros to multiples of 16.
    """

    codes: Tensor | None
    transposed: Tensor | None
    scale: Tensor
    shape: tuple[int, int]

    @property
    def plain(self) -> Tensor:
        """The codes without their padding."""
        assert self.codes is not None
        return self.codes[: self.shape[0], : self.shape[1]]

    @property
    def T(self) -> Self:
        return self._replace(codes=self.transposed, transposed=self.codes, shape=self.shape[::-1])


def power_of_two_scale(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The least that fits `amax`, or a NaN if that is not finite, since a saturating cast would hide it.

    Under a power of two a value rounds alike whatever else its tensor holds, short of underflow.
    """
    # Both formats end at 1.75 times a power of two. The sum carries into the exponent above that mantissa.
    power = ((amax.clamp(min=SMALLEST_AMAX).view(torch.int32) + 0x1FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(amax.isfinite(), power * (1.75 / torch.finfo(dtype).max), torch.nan)


def to_fp8(x: Tensor, amax: Tensor, dtype: torch.dtype, codes: bool, transposed: bool) -> Scaled:
    """The layouts asked for. `x` may be codes already, cast with the same `amax`."""
    scale = power_of_two_scale(amax, dtype)
    height, width = x.shape
    plain = (x if x.dtype == dtype else cast(x, scale, dtype)).view(torch.uint8)
    plain = F.pad(plain, (0, -width % ALIGNMENT, 0, -height % ALIGNMENT)).contiguous().view(dtype)
    return Scaled(plain if codes else None, plain.T.contiguous() if transposed else None, scale, (height, width))


def scaled_mm(a: Scaled, b: Scaled, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """`a @ b.T`. With `fast` a GPU keeps its sums in the tensor cores, which hold fewer bits than fp32."""
    assert a.codes is not None and b.codes is not None
    return unpadded(torch._scaled_mm(a.codes, b.codes.T, a.scale, b.scale, out_dtype=dtype, use_fast_accum=fast), a, b)


def add_scaled_mm_(total: Tensor, a: Scaled, b: Scaled) -> None:
    total.add_(scaled_mm(a, b, total.dtype))


def unpadded(product: Tensor, a: Scaled, b: Scaled) -> Tensor:
    shape = (a.shape[0], b.shape[0])
    return product if product.shape == shape else torch.slice_copy(product[: shape[0]], 1, 0, shape[1])
