import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpcore.data.order import interleave, shuffle


def order(positions, size, key):
    return shuffle(np.array(positions), np.full(len(positions), size), np.full(len(positions), key, np.uint64))


@given(size=st.integers(1, 3000), key=st.integers(0, 2**64 - 1), epoch=st.integers(0, 10**9))
def test_an_epoch_holds_every_sample_once(size, key, epoch):
    assert sorted(order(epoch * size + np.arange(size), size, key)) == list(range(size))


def test_every_sample_is_as_likely_at_every_place():
    size, epochs = 10, 5000
    orders = order(np.arange(size * epochs), size, 7).reshape(epochs, size)
    counts = np.array([np.bincount(place) for place in orders.T])
    assert ((counts - 500) ** 2 / 500).sum() < 145  # chi-squared: mean 90, deviation 14


@pytest.mark.parametrize("size", [10**5, 2**40 + 1])
def test_neighbours_are_spread_over_the_whole_source(size):
    samples = order(np.arange(10_000), size, 3) / size
    assert 0 <= samples.min() < 0.001 and 0.999 < samples.max() < 1
    assert abs(np.corrcoef(samples[:-1], samples[1:])[0, 1]) < 0.04


def test_order_stays_as_checkpoints_expect_it():
    assert order(np.arange(10), 5, 1234).tolist() == [0, 3, 1, 4, 2, 1, 4, 3, 0, 2]


@given(st.lists(st.floats(1e-4, 1e3), min_size=1, max_size=30))
def test_every_source_stays_within_one_sample_of_its_share(weights):
    shares = np.array(weights) / sum(weights)
    sources, earlier = interleave(shares, np.zeros(len(shares), np.int64), 300)
    counts = np.cumsum(sources[:, None] == np.arange(len(shares)), axis=0)
    assert np.abs(counts - np.arange(1, 301)[:, None] * shares).max() < 1 + 1e-9
    assert (earlier == counts[np.arange(300), sources] - 1).all()
