"""Recognises a model's format from its files."""

from mpcore.config import ModelConfig
from mpcore.data.hub import may_be_hub_id, typed_path
from mpcore.dist_checkpointing import find_latest, open_checkpoint
from mpcore.errors import CheckpointError
from mpcore.interop.architecture import given_architecture, weight_shapes
from mpcore.interop.huggingface import download, is_huggingface, open_huggingface
from mpcore.interop.links import check_shapes
from mpcore.interop.megatron import open_megatron
from mpcore.interop.megatron_files import find_megatron
from mpcore.interop.stored import StoredModel
from mpcore.optimizer import MOMENTS, UPDATES


def open_model(name: str, model: ModelConfig | None = None) -> StoredModel:
    """Opens a checkpoint, a run's folder, a Hugging Face folder or id, or a Megatron folder. It reads no weights.

    `model` is used only where the source records no architecture.
    """
    if "://" in name:
        return _open_own(name, name, model)
    try:
        path = typed_path(name)
        if not name or not (path.exists() or find_latest(path)):  # an interrupted overwrite lies beside its path
            if not may_be_hub_id(name):
                raise CheckpointError(f"{name!r} does not exist")
            return open_huggingface(download(name), name)
        if path.is_file():
            raise CheckpointError(f"{name} is a file; give the folder of a checkpoint or a model")
        if folder := find_megatron(path):
            return open_megatron(folder, name, model)
        if is_huggingface(path) and not find_latest(path):
            return open_huggingface(path, name)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or name}: {error.strerror}") from None
    return _open_own(str(path), name, model)


def _open_own(location: str, name: str, model: ModelConfig | None) -> StoredModel:
    if not (path := find_latest(location)):
        raise CheckpointError(f"{name} holds no complete checkpoint, no Hugging Face model and no Megatron checkpoint")
    source = open_checkpoint(path)
    run = source.values.get("config")
    recorded = run.get("model") if isinstance(run, dict) else None
    config = ModelConfig.parse(recorded) if recorded else given_architecture(name, model)
    shapes = weight_shapes(config)
    if UPDATES in source.tensors:
        shapes |= {moment + key: shape for moment in MOMENTS for key, shape in shapes.items()}
    check_shapes(name, {key: info for key, info in source.tensors.items() if key != UPDATES}, shapes)
    return StoredModel(name, path, source.format, source, config)
