"""Hugging Face models, read from a folder or the hub, and written to a folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from mpcore.config import ModelConfig
from mpcore.data.hub import fetch
from mpcore.data.tokenizer import COMPANION_FILES, MAIN_FILE, ByteTokenizer
from mpcore.dist_checkpointing import Source
from mpcore.dist_checkpointing.storage import dtype_name
from mpcore.dist_checkpointing.stores import LocalStore
from mpcore.errors import CheckpointError, ConfigError, DataError
from mpcore.interop.architecture import EMBEDDING, weight_shapes
from mpcore.interop.files import parse_json, read_json, read_side_file
from mpcore.interop.hf_config import family_of, import_notes, read_config, sliding_window, write_config
from mpcore.interop.hf_families import HEAD, Family, has_stacked_experts
from mpcore.interop.links import Link, Linked, Region, check_links
from mpcore.interop.safetensors import INDEX, SINGLE, open_safetensors, weight_files, write_safetensors
from mpcore.interop.stored import HUGGINGFACE_FILES, TOKENIZER_FILES, StoredModel
from mpcore.interop.stream import Stream

CONFIG, _TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
_TOKENIZER = (MAIN_FILE, *COMPANION_FILES)
_CARRIED = (CONFIG, "generation_config.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_BUFFERS = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")  # constants that older versions saved


def download(name: str) -> Path:
    """Fetches the config first, so that a model that cannot be used costs no long download."""
    folder = fetch(name, [CONFIG, INDEX], CheckpointError)
    _read_config(folder, name)
    return fetch(name, [*weight_files(folder), *_TOKENIZER, *_CARRIED], CheckpointError, revision=folder.name)


def is_huggingface(folder: Path) -> bool:
    return any((folder / file).is_file() for file in (CONFIG, SINGLE, INDEX))


def open_huggingface(folder: Path, name: str) -> StoredModel:
    settings, config = _read_config(folder, name)
    source = _link(name, open_safetensors(folder), family_of(settings), config)
    has_tokenizer = (folder / MAIN_FILE).is_file()
    source.files = {
        (TOKENIZER_FILES if has_tokenizer and file in _TOKENIZER else HUGGINGFACE_FILES) + file: read_side_file(path)
        for file in (*_TOKENIZER, *_CARRIED)
        if (path := folder / file).is_file()
    }
    notes = import_notes(settings, config)
    return StoredModel.imported(name, folder, "hf", source, config, notes, tokenizer=name if has_tokenizer else None)


def _read_config(folder: Path, name: str) -> tuple[dict[str, Any], ModelConfig]:
    settings = read_json(folder / CONFIG)
    try:
        sliding_window(settings)
        return settings, read_config(settings)
    except ConfigError as error:
        raise ConfigError(f"{name}/{CONFIG}: {error}") from None


def _link(name: str, files: Source, family: Family, config: ModelConfig) -> Linked:
    stored = {key: info for key, info in files.tensors.items() if not key.endswith(_BUFFERS)}
    shapes = weight_shapes(config)
    prefix = family.prefix if any(key.startswith(family.prefix) for key in stored) else ""
    links = family.links(shapes, prefix, has_stacked_experts(stored))
    copies = []
    if config.tie_embeddings and HEAD in stored:
        head = Link(Region.whole(EMBEDDING, shapes[EMBEDDING]), Region.whole(HEAD, shapes[EMBEDDING]))
        if links[0].origin.key in stored:
            copies.append(head)
        else:
            links[0] = head
    check_links(name, stored, [*links, *copies])
    return Linked(files, links, copies)


def export_huggingface(model: StoredModel, stream: Stream, folder: Path) -> list[str]:
    """Writes `stream`, which has one dtype, and returns what the user should be told."""
    settings = exported_settings(model, stream.tensors[EMBEDDING].dtype)
    family = family_of(settings)
    links = family.links(weight_shapes(model.config), family.prefix)
    write_safetensors(Linked(stream, map(Link.reverse, links)), folder)
    return write_side_files(model, settings, folder)


def exported_settings(model: StoredModel, dtype: torch.dtype) -> dict[str, Any]:
    settings = write_config(model.config, model.huggingface_config, model.context_length)
    return settings | dict.fromkeys(("torch_dtype", "dtype"), dtype_name(dtype))


def write_side_files(model: StoredModel, settings: dict[str, Any], folder: Path) -> list[str]:
    """Writes the config and the tokenizer, and returns what the user should be told."""
    carried = model.files_in(HUGGINGFACE_FILES) | model.files_in(TOKENIZER_FILES)
    if model.source.values.get("tokenizer") == ByteTokenizer.name:
        carried = ByteTokenizer.exported_files() | carried
    files = {name: carried[name] for name in (*_TOKENIZER, *_CARRIED) if name in carried}
    if not model.huggingface_config and model.tokenizer:
        with suppress(DataError):  # a tokenizer need not have one
            settings = settings | {"eos_token_id": model.tokenizer.end_of_text}
        if MAIN_FILE in files:
            # Without a class, transformers takes the family's, which splits text in its own way.
            own = parse_json(files.get(_TOKENIZER_CONFIG, b"{}"), _TOKENIZER_CONFIG)
            files[_TOKENIZER_CONFIG] = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | own).encode()
    files[CONFIG] = json.dumps(settings, indent=2, sort_keys=True).encode()
    for name, content in files.items():
        LocalStore(str(folder)).write(name, [content])

    family = family_of(settings)
    notes = [f"In transformers, this is a {family.architecture}."]
    if model.config.dropout and "dropout" not in family.settings:
        notes.append(f"dropout={model.config.dropout} is not recorded: this family has no such setting.")
    if not files.keys() & {MAIN_FILE, "tokenizer.model", "vocab.json"}:
        notes.append("The source has no tokenizer files, so the export has none.")
    elif settings["model_type"] == "qwen2" and not model.huggingface_config:
        notes.append("AutoTokenizer splits text as Qwen does for this family: use PreTrainedTokenizerFast instead.")
    return notes
