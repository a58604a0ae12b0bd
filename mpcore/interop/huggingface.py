"""Hugging Face models, from a folder or the hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpcore.config import ModelConfig
from mpcore.data.tokenizer import COMPANION_FILES, MAIN_FILE
from mpcore.errors import CheckpointError, ConfigError
from mpcore.interop.architecture import EMBEDDING, weight_shapes
from mpcore.interop.files import read_json, read_side_file
from mpcore.interop.hf_config import family_of, import_notes, read_config, sliding_window
from mpcore.interop.hf_families import HEAD, Family
from mpcore.interop.links import Link, Linked, Region, check_links
from mpcore.interop.safetensors import INDEX, SINGLE, Safetensors, weight_files
from mpcore.interop.stored import HUGGINGFACE_FILES, TOKENIZER_FILES, StoredModel

CONFIG = "config.json"
_TOKENIZER = (MAIN_FILE, *COMPANION_FILES)
_CARRIED = (CONFIG, "generation_config.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_BUFFERS = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")  # constants that older versions saved


def download(name: str) -> Path:
    """Fetches the config first, so that a model that cannot be used costs no long download."""
    from huggingface_hub import snapshot_download  # slow to import
    from huggingface_hub.utils import tqdm

    class UnlessQuick(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    def fetch(files: Sequence[str], revision: str | None = None) -> Path:
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(files), tqdm_class=UnlessQuick))
        except Exception as error:  # the errors of the hub and of its HTTP client share no base
            reason = str(error).strip().partition("\n")[0]
            raise CheckpointError(f"{name} is not a path, and Hugging Face did not supply it: {reason}") from error

    folder = fetch([CONFIG, INDEX])
    _read_config(folder, name)
    return fetch([*weight_files(folder), *_TOKENIZER, *_CARRIED], revision=folder.name)


def is_huggingface(folder: Path) -> bool:
    return any((folder / file).is_file() for file in (CONFIG, SINGLE, INDEX))


def open_huggingface(folder: Path, name: str) -> StoredModel:
    settings, config = _read_config(folder, name)
    source = _link(name, Safetensors(folder), family_of(settings), config)
    has_tokenizer = (folder / MAIN_FILE).is_file()
    source.files = {
        (TOKENIZER_FILES if has_tokenizer and file in _TOKENIZER else HUGGINGFACE_FILES) + file: read_side_file(path)
        for file in (*_TOKENIZER, *_CARRIED)
        if (path := folder / file).is_file()
    }
    notes = import_notes(settings, config)
    return StoredModel.imported(name, "hf", source, config, notes, tokenizer=name if has_tokenizer else None)


def _read_config(folder: Path, name: str) -> tuple[dict, ModelConfig]:
    settings = read_json(folder / CONFIG)
    try:
        sliding_window(settings)
        return settings, read_config(settings)
    except ConfigError as error:
        raise ConfigError(f"{name}/{CONFIG}: {error}") from None


def _link(name: str, files: Safetensors, family: Family, config: ModelConfig) -> Linked:
    stored = {key: info for key, info in files.tensors.items() if not key.endswith(_BUFFERS)}
    shapes = weight_shapes(config)
    links = family.links(shapes, family.prefix if any(key.startswith(family.prefix) for key in stored) else "")
    copies = []
    if config.tie_embeddings and HEAD in stored:
        head = Link(Region.whole(EMBEDDING, shapes[EMBEDDING]), Region.whole(HEAD, shapes[EMBEDDING]))
        if links[0].origin.key in stored:
            copies.append(head)
        else:
            links[0] = head
    check_links(name, stored, [*links, *copies])
    return Linked(files, links, copies)
