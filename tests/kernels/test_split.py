import importlib.util

import pytest
import torch

from mpcore.kernels import Kernels
from mpcore.kernels.split import join, split
from tests.kernels.cases import DEVICE, adamw_case, randn

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # numpy's, on NaNs in the interpreter
implementations = pytest.mark.parametrize(
    "kernels",
    [
        Kernels,
        lambda: Kernels.select(torch.device("cpu"), compile=True),
        pytest.param(Kernels.triton, marks=needs_triton),
    ],
    ids=["definition", "compiled", "triton"],
)


def patterns(highs):
    """The given high halves, each with the low halves at which the rounding or the borrow changes."""
    lows = torch.tensor([0, 1, 0x7FFE, 0x7FFF, 0x8000, 0x8001, 0xFFFE, 0xFFFF])
    return ((highs[:, None] << 16) | lows).flatten().to(torch.int32).view(torch.float32)


def bits(x):
    return x.view(torch.int32 if x.itemsize == 4 else torch.int16)


def test_every_boundary_pattern_is_exact():
    main = patterns(torch.arange(1 << 16))
    weight, remainder = split(main)
    nan = main.isnan()
    assert torch.equal(bits(join(weight, remainder))[~nan], bits(main)[~nan])
    assert weight[nan].isnan().all() and join(weight, remainder)[nan].isnan().all()

    halves = main.view(torch.int16).view(-1, 2)
    assert torch.equal(remainder, halves[:, 0])
    assert torch.equal(bits(weight)[~nan], (halves[:, 1] + (halves[:, 0] < 0))[~nan])


def test_the_weight_is_the_nearest_bf16_with_ties_away_from_zero():
    main = patterns(torch.arange(1 << 16))
    main = main[main.isfinite()]
    weight, remainder = split(main)
    tie = remainder == -0x8000
    assert torch.equal(bits(weight[~tie]), bits(main[~tie].bfloat16()))
    assert (weight[tie].abs() > main[tie].abs()).all()


def test_a_zero_written_over_a_weight_stays_zero():
    weight = torch.tensor([0.0, -0.0], dtype=torch.bfloat16)
    assert torch.equal(bits(join(weight, torch.tensor([-1, -0x8000], dtype=torch.int16))), bits(weight.float()))


@implementations
def test_the_update_splits_as_the_definition_does(kernels):
    highs = torch.tensor([0x0080, 0x3F7F, 0x3F80, 0x7F7F, 0x7F80, 0x7FC0, 0x7FFF])
    main = patterns(torch.cat([highs, highs | 0x8000])).to(DEVICE)
    weight, remainder = split(main)
    weight[0], remainder[0], main[0] = 0, -5, 0
    at_rate_zero = torch.tensor([1, 1, 1, 0, 1, 0.1, 0.95, 0.05, 1e-8], device=DEVICE)
    kernels().adamw_(weight, remainder, *(torch.ones_like(main) for _ in range(3)), at_rate_zero)
    assert torch.equal(bits(weight), bits(split(main)[0]))
    assert torch.equal(remainder[~main.isnan()], split(main)[1][~main.isnan()])


@implementations
def test_100_steps_with_remainders_equal_100_with_an_fp32_copy(kernels):
    adamw_ = kernels().adamw_
    halved, plain = adamw_case(torch.bfloat16, 1024), adamw_case(torch.float32, 1024)
    for step in range(100):
        for state in (halved, plain):
            state[2].copy_(randn(1024 + step)[:1024])
            adamw_(*state)
    assert torch.equal(bits(join(*halved[:2])), bits(plain[0]))
    assert torch.equal(halved[3], plain[3]) and torch.equal(halved[4], plain[4])
