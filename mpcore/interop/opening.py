"""Recognises a model's format from its files."""

import re
from pathlib import Path

from mpcore.config import ModelConfig
from mpcore.errors import CheckpointError
from mpcore.interop.huggingface import download, is_huggingface, open_huggingface
from mpcore.interop.stored import StoredModel


def open_model(name: str, model: ModelConfig | None = None) -> StoredModel:
    """Opens a checkpoint, a run's folder, a Hugging Face folder or id, or a Megatron folder. It reads no weights.

    `model` is used only where the source records no architecture.
    """
    path = Path(name).expanduser()
    if not path.exists():
        if not _may_be_hub_id(name):
            raise CheckpointError(f"{name} does not exist")
        return open_huggingface(download(name), name)
    if is_huggingface(path):
        return open_huggingface(path, name)
    raise CheckpointError(f"{name} holds no model in a format that mpcore reads")


def _may_be_hub_id(name: str) -> bool:
    """A name inside a folder that exists is a mistyped path: it must not fetch a stranger's model."""
    owner, slash, _ = name.partition("/")
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)) and not (slash and Path(owner).is_dir())
