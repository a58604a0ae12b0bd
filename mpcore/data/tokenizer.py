"""Text to token ids and back: raw UTF-8 bytes, or a Hugging Face `tokenizer.json`."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property

import numpy as np
import tokenizers

from mpcore.data.hub import fetch, may_be_hub_id, typed_path
from mpcore.errors import DataError

MAIN_FILE = "tokenizer.json"
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
COMPANION_FILES = (*SETTINGS_FILES, "chat_template.jinja")
USUAL_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
# Shows what a normaliser and a pre-tokeniser do, however the file spells them.
PROBE_TEXT = "It's 1234567.89,  THEY'LL say:\r\n\n\t    camelCase_x(\ufb01) caf\xe9 cafe\u0301 \u4e2d\u6587 \U0001f600 "


class Tokenizer(ABC):
    name: str

    @staticmethod
    def from_files(name: str, files: Mapping[str, bytes]) -> "Tokenizer":
        """The inverse of `files`."""
        if not files or files.get(MAIN_FILE) == ByteTokenizer.exported_files()[MAIN_FILE]:
            return ByteTokenizer()
        return HuggingFaceTokenizer(name, files)

    def __reduce__(self) -> tuple[object, ...]:
        # Pickling a `tokenizers` object would lose `encode_special_tokens`.
        return Tokenizer.from_files, (self.name, self.files())

    @abstractmethod
    def files(self) -> dict[str, bytes]: ...

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """The largest id plus one, added tokens included."""

    @property
    @abstractmethod
    def end_of_text(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, whatever their names and the formatting of their files."""

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The int32 ids of each text. No special token is added, and none is recognised in the text."""

    def encode_prompt(self, text: str) -> list[int]:
        """With the beginning-of-text token, where the tokenizer adds one, and the special tokens that `text` spells."""
        return self.encode([text])[0].tolist()

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens."""


class ByteTokenizer(Tokenizer):
    name = fingerprint = "bytes"
    vocab_size = 256
    end_of_text = 0xFF  # UTF-8 never holds this byte

    def files(self) -> dict[str, bytes]:
        return {}

    @classmethod
    def exported_files(cls) -> dict[str, bytes]:
        """The same ids for transformers: a byte-level BPE without merges, whose file is alike on every version."""
        unprintable = [*range(33), *range(127, 161), 173]  # which that format spells with the letters from 256 on
        letters = [chr(256 + unprintable.index(byte) if byte in unprintable else byte) for byte in range(255)]
        end = USUAL_END_OF_TEXT[0]
        stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        model = {"type": "BPE", "vocab": {token: n for n, token in enumerate([*letters, end])}, "merges": []}
        main = {"version": "1.0", "added_tokens": [], "pre_tokenizer": stage, "decoder": stage, "model": model}
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
        return {MAIN_FILE: json.dumps(main).encode(), SETTINGS_FILES[0]: json.dumps(settings).encode()}

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(token) for token in ids if token < self.end_of_text).decode(errors="replace")


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, files: Mapping[str, bytes]) -> None:
        self.name = name
        self._files = dict(files)
        try:
            self._backend = tokenizers.Tokenizer.from_str(files[MAIN_FILE].decode("utf-8-sig"))
            self._declared_ends = [json.loads(files[file]).get("eos_token") for file in SETTINGS_FILES if file in files]
        except Exception as error:  # tokenizers raises nothing narrower
            raise DataError(f"The files of tokenizer {name} cannot be read: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    @cached_property
    def vocab_size(self) -> int:
        return max(self._backend.get_vocab().values(), default=-1) + 1

    @cached_property
    def end_of_text(self) -> int:
        declared = [end["content"] if isinstance(end, dict) else end for end in self._declared_ends if end]
        for token in declared or USUAL_END_OF_TEXT:
            if (token_id := self._backend.token_to_id(token)) is not None:
                return token_id
        raise DataError(
            f"Tokenizer {self.name} has no end-of-text token. "
            f'Name one of its tokens as "eos_token" in a {SETTINGS_FILES[0]} beside its {MAIN_FILE}.'
        )

    @cached_property
    def fingerprint(self) -> str:
        merges = json.loads(self._backend.to_str())["model"].get("merges")
        behaviour = [self._backend.get_vocab(), merges, self.encode([PROBE_TEXT])[0].tolist()]
        return hashlib.sha256(json.dumps(behaviour, sort_keys=True).encode()).hexdigest()[:16]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise DataError(f"Tokenizer {self.name} cannot encode a text: {error}") from error
        return [np.fromiter(encoding.ids, np.int32, len(encoding)) for encoding in encodings]

    def encode_prompt(self, text: str) -> list[int]:
        backend = copy(self._backend)
        backend.encode_special_tokens = False
        framed = backend.encode(text)
        last = max((at for at, added in enumerate(framed.special_tokens_mask) if not added), default=0)
        return framed.ids[: last + 1]  # without the end that a template adds

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(token) for token in ids])


def load_tokenizer(name: str) -> Tokenizer:
    """Load `bytes`, a `tokenizer.json`, a folder that holds one, or a Hugging Face model's."""
    if name == ByteTokenizer.name:
        return ByteTokenizer()
    location = typed_path(name)
    if not name or not location.exists():
        if name.endswith(".json") or not may_be_hub_id(name):
            raise DataError(f"Tokenizer {name!r} does not exist.")
        location = fetch(name, [MAIN_FILE, *COMPANION_FILES], DataError)
    main = location / MAIN_FILE if location.is_dir() else location
    paths = {MAIN_FILE: main} | {file: main.parent / file for file in COMPANION_FILES}
    if not main.is_file():
        raise DataError(f"Tokenizer {name} has no {MAIN_FILE}.")
    return Tokenizer.from_files(name, {file: path.read_bytes() for file, path in paths.items() if path.is_file()})
