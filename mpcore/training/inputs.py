"""What a run reads: its starting weights, its tokenizer and its data. Opening them checks them, and needs no ranks."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Self

from mpcore.config import Config
from mpcore.data import Blend, Tokenizer, resolve_tokenizer
from mpcore.errors import CheckpointError, ConfigError
from mpcore.interop import StoredModel
from mpcore.training.settings import check_same_model, open_origin


@dataclass(frozen=True)
class Inputs:
    origin: StoredModel | None
    resuming: bool
    tokenizer: Tokenizer | None
    valid: dict[str, tuple[float, Blend]]
    """Each validation source alone, with its share."""

    @classmethod
    def open(cls, config: Config) -> Self:
        train, data, model = config.train, config.data, config.model
        origin, resuming = open_origin(train, config.checkpoint_dir, model) or (None, False)
        if origin:
            check_same_model(model, origin.config, origin.name, resuming)
            origin.check_sequence_length(train.seq_length)
        weights = _weights(data.valid)
        if data.valid and not weights:
            raise ConfigError("data.valid needs a source with a weight above 0")
        names = [*_weights(data.train), *weights]
        tokenizer = resolve_tokenizer(data.tokenizer, origin.tokenizer if origin else None, names)
        if tokenizer and tokenizer.vocab_size > model.vocab_size:
            raise ConfigError(
                f"the tokenizer {tokenizer.name} has {tokenizer.vocab_size} ids, "
                f"more than model.vocab_size={model.vocab_size}"
            )
        total = sum(weights.values())
        valid = {name: (weight / total, _blend(config, name, tokenizer, True)) for name, weight in weights.items()}
        return cls(origin, resuming, tokenizer, valid)

    def training_data(self, config: Config) -> Blend:
        """The blend at its start. It refuses an origin that training cannot resume from."""
        blend = _blend(config, config.data.train, self.tokenizer, False)
        if self.origin and self.resuming:
            if not self.origin.has_optimizer:
                raise CheckpointError(f"{self.origin.name} has no optimizer state; use it as train.init_from")
            if "data" in self.origin.source.values:
                copy(blend).load_state_dict(self.origin.source.values["data"])
        return blend


def _blend(config: Config, sources: str | Mapping[str, float], tokenizer: Tokenizer | None, validation: bool) -> Blend:
    sizes = {"seq_length": config.train.seq_length, "seed": config.train.seed, "vocab_size": config.model.vocab_size}
    return Blend(sources, tokenizer=tokenizer, validation=validation, document_mask=config.data.document_mask, **sizes)


def _weights(sources: str | Mapping[str, float] | None) -> dict[str, float]:
    return {sources: 1.0} if isinstance(sources, str) else {name: w for name, w in (sources or {}).items() if w}
