from pathlib import Path

from mpcore.config import Config

CONFIGS = Path(__file__).parents[2] / "configs"


def config_of(model, parallel, data=None, optimizer=None, **train):
    """Its data does not exist."""
    sections = {"model": model, "parallel": parallel, "train": train, "optimizer": optimizer}
    return Config.parse(sections | {"output_dir": "unused", "data": {"train": "missing"} | (data or {})})
