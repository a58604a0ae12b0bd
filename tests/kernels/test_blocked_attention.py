import pytest
import torch

from mpcore.kernels import attention, blocked_attention


@pytest.mark.parametrize(
    ("batch", "length", "heads", "groups", "size"),
    [(16, 2, 1, 1, 2), (2, 65, 9, 3, 6), (3, 300, 4, 4, 64), (1, 256, 8, 1, 128)],
)
def test_matches_the_definition_to_the_rounding_of_bf16(batch, length, heads, groups, size):
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(batch, length, n, size, generator=generator).bfloat16() for n in (heads, groups, groups, heads)
    )

    def results(module, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        out = module.causal_attention(*leaves)
        return out, *torch.autograd.grad(out, leaves, upstream.to(dtype))

    for ours, exact in zip(results(blocked_attention, torch.bfloat16), results(attention, torch.float32), strict=True):
        assert ours.dtype == torch.bfloat16 and (ours - exact).norm() < 2**-6 * exact.norm()
