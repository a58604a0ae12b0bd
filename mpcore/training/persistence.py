"""What a run saves, and where it starts: its own checkpoint, else `resume_from`, else `init_from`, else afresh."""

import logging
from contextlib import AbstractContextManager
from typing import Any, Self

from mpcore import dist_checkpointing as dc
from mpcore.config import Config, ModelConfig
from mpcore.data import Blend
from mpcore.errors import CheckpointError, MpcoreError
from mpcore.interop.stored import TOKENIZER_FILES
from mpcore.models import GPT
from mpcore.optimizer import DistributedOptimizer
from mpcore.training.inputs import Inputs
from mpcore.training.settings import check_same_model, differences
from mpcore.training.watchdog import Heartbeat

logger = logging.getLogger(__name__)

_SAVES_FORESEEN = 100_000  # train.steps may stand for "no end"


class Persistence:
    def __init__(
        self,
        config: Config,
        model: GPT,
        optimizer: DistributedOptimizer,
        inputs: Inputs,
        data: Blend,
        heartbeat: Heartbeat,
    ) -> None:
        self._config, self._model, self._optimizer, self._inputs = config, model, optimizer, inputs
        self._data, self._heartbeat, saves = data, heartbeat, config.checkpoint
        self._series = dc.CheckpointSeries(
            config.checkpoint_dir, saves.keep, saves.keep_every, saves.format, stall_s=config.train.timeout_s
        )
        self._files: dict[str, bytes] = {}

    def restore(self) -> tuple[int, int]:
        """Returns the steps and the tokens that are already behind the run."""
        train, origin = self._config.train, self._inputs.origin
        if position := self._series.load_latest(lambda source: self._resume(source, self._config.checkpoint_dir)):
            return position
        if origin is None:
            return 0, 0
        for note in origin.notes:
            logger.warning("%s", note)
        if train.resume_from:
            return self._resume(origin.source, origin.name)
        if not train.init_from:
            raise CheckpointError(f"{origin.name} vanished while the job was starting")
        self._load({"main": self._optimizer.sharded_state_dict()["main"]}, origin.source)
        logger.info("Starting from the weights of %s.", origin.name)
        if (theirs := origin.config.dropout) != (ours := self._config.model.dropout):
            logger.info("They were trained with dropout %g; this run has model.dropout=%g.", theirs, ours)
        return 0, 0

    def check_destination(self, step: int) -> None:
        every, last = self._config.checkpoint.every, self._config.train.steps
        if every:
            saves = [*range((step // every + 1) * every, last, every)[:_SAVES_FORESEEN], last]
            with self._heartbeat.excused("checking the checkpoints' folder", self._series.pulse):
                self._series.check_destination(self._optimizer.sharded_state_dict(), saves)

    def save(self, step: int, tokens: int, data: dict[str, Any]) -> None:
        """Returns once training may go on; the checkpoint is written meanwhile."""
        state, tokenizer = self._model.state, self._inputs.tokenizer
        files = self._files | {
            TOKENIZER_FILES + name: text for name, text in (tokenizer.files() if tokenizer else {}).items()
        }
        values = {
            "step": step,
            "tokens": tokens,
            "dtype": self._config.train.precision,
            "layout": {name: getattr(state, name).size for name in ("tp", "pp", "dp", "cp", "ep")},
            "config": self._config.model_dump(mode="json"),
            "tokenizer": tokenizer.name if tokenizer else None,
            "data": data,
        }
        with self._saving():
            self._series.save(step, values | {"optimizer": self._optimizer.sharded_state_dict()}, files=files)

    def check(self) -> None:
        """Raises the failure of a save in the background, without waiting for one that still runs."""
        self._series.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Finishes the save in progress, also when the run ends on bad data or on divergence."""
        with self._saving():
            if kind is None:
                self._series.close()
            elif issubclass(kind, MpcoreError):
                self._series.wait()

    def _saving(self) -> AbstractContextManager[None]:
        return self._heartbeat.excused("saving a checkpoint", self._series.pulse)

    def _resume(self, source: dc.Source, name: str) -> tuple[int, int]:
        values = source.values
        check_same_model(self._config.model, ModelConfig.parse(values["config"]["model"]), name, resuming=True)
        self._load(self._optimizer.sharded_state_dict(), source)
        if "data" in values:
            self._data.load_state_dict(values["data"])
        else:
            logger.warning("%s records no data position, so each source is read from its start.", name)
        logger.info("Resuming after step %d, from %s.", values["step"], name)
        for change in differences(values["config"], self._config.model_dump(mode="json")):
            logger.info("  changed %s%s", change, " (no effect on a resume)" * change.startswith("train.init_from"))
        return values["step"], values.get("tokens", 0)

    def _load(self, shards: dict[str, Any], source: dc.Source) -> None:
        """Through the optimizer, so that fp32 weights keep every bit and each DP rank reads only its share."""
        self._optimizer.load_state_dict(dc.load(shards, source))
        self._files = dict(source.files)
