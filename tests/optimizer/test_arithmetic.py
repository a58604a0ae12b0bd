import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mpcore import OptimizerConfig
from mpcore.optimizer import learning_rate
from mpcore.optimizer.layout import Entry, plan_buckets
from mpcore.parallel.flat import boxes_of_range


@given(st.lists(st.integers(1, 5), max_size=3), st.data())
def test_boxes_tile_a_flat_range(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    stop = data.draw(st.integers(start, whole.numel()))
    covered = []
    found = list(boxes_of_range(tuple(shape), start, stop))
    for box in found:
        assert box.start == start + len(covered)
        covered += whole[tuple(slice(a, a + n) for a, n in zip(box.offset, box.shape, strict=True))].flatten().tolist()
    assert covered == list(range(start, stop))
    assert len(found) <= max(2 * len(shape) - 1, 1)


@given(
    st.lists(st.builds(Entry, st.integers(1, 5000), st.booleans(), st.booleans()), max_size=20),
    st.sampled_from([1, 3, 16384]),
)
def test_buckets_hold_each_parameter_once(entries, dp):
    plans = plan_buckets(entries, dp, 4000)
    assert sorted(index for plan in plans for index in plan.starts) == list(range(len(entries)))
    for plan in plans:
        members = [entries[index] for index in plan.starts]
        limits = [*list(plan.starts.values())[1:], plan.size]
        assert all(at + m.size <= limit for at, m, limit in zip(plan.starts.values(), members, limits, strict=True))
        assert plan.size % dp == 0 and len({member.is_vector for member in members}) == 1
        assert len(members) == 1 or not any(member.alone for member in members)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "constant"}, {1: 0.1, 10: 1, 60: 1, 110: 1}),
        ({"schedule": "linear"}, {5: 0.5, 10: 1, 35: 0.775, 110: 0.1}),
        ({"schedule": "cosine"}, {10: 1, 35: 0.1 + 0.45 * (1 + 0.5**0.5), 60: 0.55, 110: 0.1}),
        ({"schedule": "cosine", "decay_steps": 30, "min_lr": 0}, {20: 0.5, 30: 0, 31: 0}),
        ({"schedule": "wsd", "decay_steps": 100}, {50: 1, 90: 1, 95: 0.55, 100: 0.1, 110: 0.1}),
        ({"schedule": "linear", "warmup_steps": 0}, {55: 0.55}),
        ({"schedule": "cosine", "warmup_steps": 200}, {110: 0.55}),
    ],
)
def test_learning_rate(settings, rates):
    config = OptimizerConfig(**{"lr": 1, "warmup_steps": 10} | settings)
    assert {step: learning_rate(config, step, 110) for step in rates} == pytest.approx(rates)
