"""FP8 operands and products: the definitions against plain arithmetic, and the Triton kernels against those."""

import math

import numpy as np
import pytest
import torch

from mpcore.errors import ConfigError
from mpcore.kernels import Kernels, fp8
from mpcore.kernels.fp8 import E4M3, E5M2
from mpcore.kernels.fp8_matmul import power_of_two_scale
from tests.kernels.cases import DEVICE, randn

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
    pytest.mark.skipif(DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="no FP8"),
]
DEFINED = Kernels()
both_formats = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=["e4m3", "e5m2"])


@pytest.fixture
def fast(monkeypatch):
    """The interpreter's cast to FP8 loses a carry into the exponent, so it gets the GPU's: nearest, saturating."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    original = interpreter._convert_float

    def convert(values, source, target, rounding):
        if not target.is_fp8():
            return original(values, source, target, rounding)
        dtype = E4M3 if target.is_fp8e4nv() else E5M2
        limit = torch.finfo(dtype).max
        return torch.from_numpy(np.array(values)).clamp(-limit, limit).to(dtype).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    return Kernels.triton()


@pytest.fixture(params=["definition", "triton"])
def kernels(request):
    return DEFINED if request.param == "definition" else request.getfixturevalue("fast")


def scaled(kernels, x, dtype=E4M3):
    return kernels.to_fp8(x, kernels.amax(x), dtype, True, True)


@both_formats
def test_the_cast_saturates_and_zeros_have_a_scale(dtype):
    limit = torch.finfo(dtype).max
    codes = fp8.cast(torch.tensor([1e30, -math.inf, 3.0]), torch.tensor(2.0), dtype)
    assert codes.float().tolist() == [limit, -limit, 1.5]
    assert fp8.scale_of(torch.tensor(448.0 * 3)) == 3
    assert fp8.scale_of(fp8.amax(torch.zeros(3))) > 0


@both_formats
def test_the_scale_is_the_least_power_of_two_that_fits(dtype):
    limit = torch.tensor(torch.finfo(dtype).max)
    peaks = torch.cat([torch.logspace(-12, 30, 500), torch.stack([limit, limit.nextafter(2 * limit)])])
    expected = [2.0 ** math.ceil(math.log2(peak / limit.item())) for peak in peaks.tolist()]
    assert power_of_two_scale(peaks, dtype).tolist() == expected


@both_formats
@pytest.mark.parametrize("shape", [(1, 1), (37, 35), (128, 64), (150, 130)], ids=str)
def test_triton_gives_the_bits_of_the_definition(fast, shape, dtype):
    x = (randn(*shape) * (randn(shape[1]) * 5).exp()).bfloat16()  # wide enough to underflow
    peak = fast.amax(x)
    assert peak == x.abs().max()
    exact = scaled(DEFINED, x, dtype)
    for source in (x, exact.plain):
        for layouts in ((True, True), (True, False), (False, True)):
            result = fast.to_fp8(source, peak, dtype, *layouts)
            assert result.scale == exact.scale and result.shape == shape
            for wanted, ours, theirs in zip(layouts, result, exact, strict=False):
                assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)) if wanted else ours is None


@pytest.mark.parametrize("sizes", [(1, 1, 1), (37, 35, 53), (32, 48, 16)], ids=str)
def test_products_of_any_size(kernels, sizes):
    """Small whole numbers are exact in FP8."""
    tokens, inputs, outputs = sizes
    x, grad = ((randn(tokens, n) * 2).round().clamp(-7, 7) for n in (inputs, outputs))
    weight = randn(outputs, inputs).round() / 64
    x8, weight8, grad8 = scaled(kernels, x), scaled(kernels, weight), scaled(kernels, grad, E5M2)
    assert torch.equal(kernels.scaled_mm(x8, weight8, torch.float32, fast=True), x @ weight.T)
    assert torch.equal(kernels.scaled_mm(grad8, weight8.T, torch.bfloat16), (grad @ weight).bfloat16())
    total = weight.clone()
    kernels.add_scaled_mm_(total, grad8.T, x8.T)
    assert torch.equal(total, weight + grad.T @ x)


@pytest.mark.parametrize("value", [0.0, math.inf, -math.inf, math.nan])
def test_zeros_stay_zero_and_an_overflow_is_not_hidden(kernels, value):
    x = torch.zeros(20, 20, device=DEVICE)
    x[17, 3] = value
    product = kernels.scaled_mm(scaled(kernels, x, E5M2), scaled(kernels, randn(5, 20)), torch.float32)
    assert product[17].isnan().all() if value else not product.any()


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(ConfigError, match=r"8\.9 or more.*A100 has 8\.0; use train\.precision=bf16"):
        Kernels.select(torch.device("cuda"), precision="fp8")
