"""Arguments for each kernel, at sizes that are awkward for blocks and masks."""

import torch

from mpcore.kernels.split import split

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def norm_case(dtype, shape, add):
    x = randn(*shape, dtype=dtype)
    return (x, *([x.flip(0) / 3] if add else []), 1 + randn(shape[-1], dtype=dtype) / 4, 1e-5)


def rope_case(dtype, batch, length, heads, kv_heads, size):
    angles = randn(length, size // 2) * 3
    return (
        randn(batch, length, heads + 2 * kv_heads, size, dtype=dtype),
        torch.stack([angles.cos(), angles.sin()]),
        kv_heads,
    )


def logits_case(dtype, rows, stride, width):
    """Targets before, inside and after this rank's columns, and in its padding."""
    targets = torch.tensor([-100, 0, width - 1, width, stride + 7, width // 2, -1] * rows, device=DEVICE)[:rows]
    return randn(rows, stride, dtype=dtype) * 4, targets, width


def adamw_case(dtype, size, apply=1.0):
    main = randn(size)
    weight, remainder = split(main) if dtype == torch.bfloat16 else (main, None)
    coefficients = torch.tensor([apply, 0.7, 0.999, 0.05, 0.4, 0.1, 0.95, 0.05, 1e-8], device=DEVICE)
    return weight, remainder, main.flip(0), main.roll(1) / 2, main.roll(2).square(), coefficients


NORM_SHAPES = [(1, 3), (37, 35), (2, 3, 5, 128), (19, 2049), (3, 8192)]
DIFFERENTIABLE = [
    *(("rms_norm", norm_case, (shape, False)) for shape in NORM_SHAPES),
    *(("add_rms_norm", norm_case, (shape, True)) for shape in NORM_SHAPES),
    *(("split_heads", rope_case, sizes) for sizes in [(1, 1, 1, 1, 2), (2, 5, 9, 3, 6), (1, 3, 32, 8, 128)]),
    *(
        ("swiglu", lambda dtype, *shape: (randn(*shape, dtype=dtype) * 3,), shape)
        for shape in [(1, 2), (2, 3, 106), (3, 2050), (2, 28672)]
    ),
]
LOGIT_SIZES = [(1, 1, 1), (7, 64, 0), (9, 64, 3), (7, 4097, 4097), (7, 12352, 12289)]
ADAMW_SIZES = [1, 1023, 2500]
