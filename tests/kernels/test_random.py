import pytest
import torch

from mpcore.kernels.random import dropout, make_key, normal

CPU = torch.device("cpu")


@pytest.mark.parametrize("first_row", [0, 5 << 32])
def test_normal_has_the_right_distribution_in_every_row_and_column(first_row):
    x = normal(make_key(0, "w", CPU), torch.arange(1000) + first_row, torch.arange(1000)).double()
    quantiles = (torch.arange(x.numel()) + 0.5) / x.numel()
    assert (torch.special.ndtr(x.flatten().sort().values) - quantiles).abs().max() < 2e-3  # Kolmogorov, p = 0.001
    for lines in (x, x.T):
        # Each of these has a standard error of 0.03.
        assert lines.mean(1).abs().max() < 0.15
        assert (lines.std(1) - 1).abs().max() < 0.15
        assert (lines.corrcoef() - torch.eye(1000)).abs().max() < 0.18


def test_seeds_and_names_give_unrelated_values():
    keys = [make_key(seed, name, CPU) for seed in (0, 1) for name in ("a", "b")]
    draws = torch.stack([normal(key, torch.arange(300), torch.arange(300)).flatten() for key in keys])
    assert (draws.corrcoef() - torch.eye(4)).abs().max() < 0.015


def test_dropout_drops_its_share_and_keeps_the_mean():
    out = dropout(torch.ones(1000, 200), make_key(0, "site", CPU), torch.arange(1000), 0.3)
    assert (out == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert out.unique().tolist() == pytest.approx([0, 1 / 0.7])
