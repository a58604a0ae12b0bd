"""What `mpcore train` and `mpcore evaluate` do: check everything that needs no ranks, then start them."""

import math

from mpcore import dist_checkpointing as dc
from mpcore.config import Config
from mpcore.errors import ConfigError
from mpcore.interop import open_model
from mpcore.models import GPT
from mpcore.planner import check_fits
from mpcore.planner.devices import detect
from mpcore.terminal import inert
from mpcore.training.assembly import place_model
from mpcore.training.evaluation import validate
from mpcore.training.inputs import Inputs
from mpcore.training.launch import RankFunction, find_job, launch
from mpcore.training.trainer import Trainer
from mpcore.training.watchdog import Heartbeat


def train(config: Config, nproc: int | None) -> int:
    return check_and_launch(_train_rank, config, nproc, training=True)


def evaluate(config: Config, nproc: int | None) -> int:
    if not config.data.valid:
        raise ConfigError("there is nothing to evaluate on; set data.valid")
    require_weights(config)
    return check_and_launch(_evaluate_rank, config, nproc, training=False)


def require_weights(config: Config) -> None:
    if latest := dc.find_latest(config.checkpoint_dir):
        open_model(latest)  # damage must not pass unnoticed, leaving init_from to be evaluated
    elif not (config.train.resume_from or config.train.init_from):
        raise ConfigError(f"there are no weights to evaluate: {config.checkpoint_dir} has no checkpoint, "
                          "and train.init_from is not set")  # fmt: skip


def check_and_launch(function: RankFunction, config: Config, nproc: int | None, training: bool) -> int:
    job = find_job(config, nproc)
    starts_ranks = not job.joined and job.world_size > 1
    if starts_ranks or not config.parallel.auto:  # a rank is about to plan anyway
        check_fits(config, job.world_size, detect(job.device, job.local_ranks), training)
    if starts_ranks:
        inputs = Inputs.open(config)
        if training:
            inputs.training_data(config)
    return launch(function, config, job)


def _train_rank(config: Config, heartbeat: Heartbeat) -> None:
    Trainer(config, heartbeat).train()


def load_for_inference(config: Config, heartbeat: Heartbeat) -> tuple[Config, Inputs, GPT]:
    """The config with its layout filled in, and the model with the run's newest weights. It has no optimizer."""
    inputs = Inputs.open(config)
    assert inputs.origin is not None
    config, model = place_model(config, False, heartbeat, training=False)
    dc.load(model.sharded_state_dict(), inputs.origin.weights_for(model.dtype))
    return config, inputs, model


def _evaluate_rank(config: Config, heartbeat: Heartbeat) -> None:
    config, inputs, model = load_for_inference(config, heartbeat)
    assert inputs.origin is not None
    with heartbeat.watched():
        loss, by_source = validate(model, inputs.valid, config.train)
    if model.state.world.rank == 0:
        print(inert("\n".join([*inputs.origin.notes, f"Weights: {inputs.origin.name}"])))
        for name, value in (by_source | ({"all": loss} if len(by_source) > 1 else {})).items():
            print(f"{inert(name)}: loss {value:.6f}, perplexity {math.exp(min(value, 700)):.4f}")
