import random
import re

import pytest

from mpcore.config import ModelConfig, ParallelConfig
from mpcore.errors import ConfigError

MODEL = ModelConfig(num_layers=2, hidden_size=24, num_attention_heads=12, vocab_size=9, moe={"num_experts": 6})


@pytest.mark.parametrize(
    ("layout", "ranks", "nearest"),
    [
        ({"ep": 4}, 8, "parallel.ep=2"),
        ({"ep": 4}, None, "parallel.ep=3"),
        ({"tp": 2, "cp": 8}, 8, "parallel.cp=4|parallel.tp=1"),
        ({"tp": 2, "shard_group_size": 3}, 8, "parallel.shard_group_size=4"),
    ],
)
def test_a_refusal_names_the_nearest_layout(layout, ranks, nearest):
    with pytest.raises(ConfigError, match=f"nearest layout that works: ({nearest})$"):
        ParallelConfig(**layout).check(MODEL, ranks)


def test_the_nearest_layout_always_works():
    rng, refused = random.Random(0), 0
    for _ in range(100):
        layout = {key: rng.choice([1, 1, 2, 3, 5, 8, 1000]) for key in ("tp", "pp", "cp", "ep", "shard_group_size")}
        ranks = rng.choice([1, 6, 8, 96, 16384])
        try:
            ParallelConfig(**layout).check(MODEL, ranks)
        except ConfigError as error:
            refused += 1
            changes = re.findall(r"parallel\.(\w+)=(\d+)", str(error).partition("works: ")[2])
            ParallelConfig(**layout | dict(changes)).check(MODEL, ranks)
    assert refused > 50
