"""TensorBoard and Weights & Biases. Both mirror `metrics.jsonl`, which stays the record."""

import logging
import uuid
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, Protocol

from mpcore.config import Config, MonitorConfig
from mpcore.errors import ConfigError, JobError
from mpcore.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


class _Tracker(Protocol):
    def log(self, metrics: Mapping[str, Any], flush: bool) -> None: ...

    def close(self) -> None: ...


def check_installed(monitor: MonitorConfig) -> None:
    for package, wanted in (("tensorboard", monitor.tensorboard), ("wandb", monitor.wandb_project)):
        # A folder of that name in the working directory is found too, but has no origin.
        if wanted and not getattr(find_spec(package), "origin", None):
            raise ConfigError(f"monitor asks for {package}, which is not installed: pip install {package}")


class Trackers:
    """A tracker that cannot start is an error. One that fails later is dropped, and training goes on."""

    def __init__(self, config: Config, folder: RunFolder | None, step: int) -> None:
        self._active: dict[str, _Tracker] = {}
        if folder and config.monitor.tensorboard:
            self._active["TensorBoard"] = _TensorBoard(folder, step)
        if folder and config.monitor.wandb_project:
            self._active["Weights & Biases"] = _WeightsAndBiases(config, folder, step)

    def log(self, metrics: Mapping[str, Any], flush: bool) -> None:
        """`flush` before a save, since a resume will not come back to these steps, and where the run may diverge."""
        self._call("log", metrics, flush)

    def close(self) -> None:
        self._call("close")

    def _call(self, method: str, *arguments: object) -> None:
        for name, tracker in list(self._active.items()):
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:
                del self._active[name]
                logger.warning(
                    "%s failed, and gets no more steps; metrics.jsonl still does. Its error: %s", name, error
                )


class _TensorBoard:
    def __init__(self, folder: RunFolder, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard then hides what earlier attempts logged after `step`.
        with folder.writing():
            self._writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def log(self, metrics: Mapping[str, Any], flush: bool) -> None:
        for name, value in _scalars(metrics).items():
            self._writer.add_scalar(name, value, metrics["step"])
        if flush:
            self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """Its history cannot be cut back, so it is sent just the steps that it lacks: offline, that is all of them."""

    def __init__(self, config: Config, folder: RunFolder, step: int) -> None:
        import wandb

        identity = folder.path / "wandb_run_id"
        with folder.writing():
            if step == 0 or not identity.exists():
                identity.write_text(uuid.uuid4().hex)
            run_id = identity.read_text().strip()
        try:
            self._run = wandb.init(
                project=config.monitor.wandb_project,
                name=folder.path.resolve().name,
                id=run_id,
                resume="allow",
                reinit="finish_previous",
                dir=folder.path,
                config=config.model_dump(mode="json"),
                settings=wandb.Settings(console="off", quiet=True),
            )
        except (wandb.Error, ValueError) as error:
            raise JobError(
                f"Weights & Biases did not start: {error}\nWith WANDB_MODE=offline it needs no network and no login."
            ) from None
        self._first_lacking = self._run.step
        for metrics in folder.history():
            self.log(metrics, flush=False)

    def log(self, metrics: Mapping[str, Any], flush: bool) -> None:
        if metrics["step"] >= self._first_lacking:
            self._run.log(_scalars(metrics), step=metrics["step"], commit=True)

    def close(self) -> None:
        self._run.finish()


def _scalars(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    scalars: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            scalars |= _scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and prefix + name != "step":
            scalars[prefix + name] = float(value)
    return scalars
