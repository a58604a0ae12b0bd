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
    tokenizer: Tokenizer | None
    train: Blend
    valid: dict[str, tuple[float, Blend]]
    """Each validation source alone, with its share."""

    @classmethod
    def open(cls, config: Config) -> Self:
        train, data, model = config.train, config.data, config.model
        origin, resuming = open_origin(train, config.checkpoint_dir, model) or (None, False)
        if origin:
            check_same_model(model, origin.config, origin.name, resuming)
            origin.check_sequence_length(train.seq_length)
            if resuming and not origin.has_optimizer:
                raise CheckpointError(f"{origin.name} has weights but no optimizer state; use it as train.init_from")
        names = [*_weights(data.train), *_weights(data.valid)]
        tokenizer = resolve_tokenizer(data.tokenizer, origin.tokenizer if origin else None, names)
        if tokenizer and tokenizer.vocab_size > model.vocab_size:
            raise ConfigError(
                f"the tokenizer {tokenizer.name} has {tokenizer.vocab_size} ids, "
                f"more than model.vocab_size={model.vocab_size}"
            )

        def blend(sources: str | Mapping[str, float], validation: bool) -> Blend:
            sizes = {"seq_length": train.seq_length, "seed": train.seed, "vocab_size": model.vocab_size}
            return Blend(sources, tokenizer=tokenizer, validation=validation, **sizes)

        weights = _weights(data.valid)
        if data.valid and not weights:
            raise ConfigError("data.valid needs a source with a weight above 0")
        valid = {name: (weight / sum(weights.values()), blend(name, True)) for name, weight in weights.items()}
        training = blend(data.train, False)
        if origin and resuming and "data" in origin.source.values:
            copy(training).load_state_dict(origin.source.values["data"])  # refuses what cannot be resumed
        return cls(origin, tokenizer, training, valid)


def _weights(sources: str | Mapping[str, float] | None) -> dict[str, float]:
    return {sources: 1.0} if isinstance(sources, str) else {name: w for name, w in (sources or {}).items() if w}
