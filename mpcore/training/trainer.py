"""The training loop."""

import logging
import math
import time
from contextlib import closing, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from mpcore.config import Config
from mpcore.data import Batch, Loader
from mpcore.errors import DivergedError
from mpcore.optimizer import learning_rate
from mpcore.parallel.collectives import all_reduce
from mpcore.training.assembly import parallelize
from mpcore.training.batches import on_device, run_batch
from mpcore.training.display import Display
from mpcore.training.evaluation import validate
from mpcore.training.hardware import peak_flops, peak_memory_bytes
from mpcore.training.inputs import Inputs
from mpcore.training.persistence import Persistence
from mpcore.training.profiling import recorded
from mpcore.training.run_folder import RunFolder, check_unused
from mpcore.training.stopping import StopRequests
from mpcore.training.summary import summarize
from mpcore.training.trackers import Trackers, check_installed
from mpcore.training.watchdog import Heartbeat

logger = logging.getLogger(__name__)


class Trainer:
    """Every rank builds one and calls `train`. It joins the job that it runs in, or runs alone."""

    def __init__(self, config: Config, heartbeat: Heartbeat | None = None) -> None:
        self.heartbeat = heartbeat or Heartbeat()
        if not dist.is_initialized() or dist.get_rank() == 0:
            check_installed(config.monitor)
            check_unused(config.output_dir, config.train.timeout_s)
        self.inputs = Inputs.open(config)
        self.data = self.inputs.training_data(config)
        fresh = self.inputs.origin is None
        self.config, self.model, self.optimizer = parallelize(config, initialize=fresh, heartbeat=self.heartbeat)
        self.state = self.model.state
        self.peak = peak_flops(self.state.device, self.model.dtype)
        self.step = self.tokens = self._skipped = 0

    def train(self) -> None:
        """Resumes if it can, and runs to `train.steps`, a stop signal or the time limit."""
        config, first_rank = self.config, self.state.world.rank == 0
        with (
            StopRequests(config.train.time_limit_s) as stops,
            closing(Display(quiet=not first_rank)) as display,
            closing(RunFolder(config.output_dir)) if first_rank else nullcontext() as folder,
            Persistence(config, self.model, self.optimizer, self.inputs, self.data, self.heartbeat) as persistence,
        ):
            self.step, self.tokens = persistence.restore()
            if self.step >= config.train.steps:
                logger.info("The run is complete. Raise train.steps to go on, or use another output_dir to start anew.")
                return
            if first_rank:
                display.summary(summarize(config, self.state, self.inputs, self.data, self.step, self.peak))
            persistence.check_destination(self.step)
            if folder:
                folder.begin(config, self.step)
            trackers = Trackers(config, folder, self.step)
            with self.heartbeat.watched():
                self._loop(stops, display, folder, trackers, persistence)
                self.optimizer.synchronize()
            with self.heartbeat.excused("sending the last metrics"):
                trackers.close()
            if self.step < config.train.steps:
                logger.info("Stopping after step %d, on %s.", self.step, stops.reason or "a signal to another rank")

    def _loop(
        self,
        stops: StopRequests,
        display: Display,
        folder: RunFolder | None,
        trackers: Trackers,
        persistence: Persistence,
    ) -> None:
        train, dp = self.config.train, self.state.dp
        with closing(Loader(self.data, train.global_batch_size, dp_rank=dp.rank, dp_size=dp.size)) as batches:
            last = False
            while not last:
                with recorded(self.config, self.step + 1, self.state, self.heartbeat, self.optimizer.synchronize):
                    started = time.perf_counter()
                    batch = next(batches)
                    metrics, stopping = self._train_step(batch, stops, started)
                last = stopping or self.step == train.steps
                if self.inputs.valid and self._due(train.eval_every, self.step == train.steps):
                    metrics["valid_loss"], metrics["valid_losses"] = validate(self.model, self.inputs.valid, train)
                saving = self._due(self.config.checkpoint.every, last)
                if folder:
                    folder.append(metrics, durable=saving)
                    trackers.log(metrics, flush=saving or metrics["skipped"])
                    display.step(metrics, train.steps, last)
                if display.reader_gone:
                    stops.reason = stops.reason or "a closed output"
                self._count_skips(metrics["skipped"])
                persistence.check()
                if saving:
                    persistence.save(self.step, self.tokens, batch.state)

    def _train_step(self, batch: Batch, stops: StopRequests, started: float) -> tuple[dict[str, Any], bool]:
        """Returns the step's metrics, and whether any rank was asked to stop."""
        train, state = self.config.train, self.state
        self.step += 1
        lr = learning_rate(self.config.optimizer, self.step, train.steps)
        loss = run_batch(self.model, batch, train.micro_batch_size, self.optimizer)
        # Before the update, so that on NCCL it does not queue behind the all-gathers of the new weights.
        mine = on_device([stops.requested(), peak_memory_bytes(state.device)], state.device)
        worst = all_reduce(mine, state.world, dist.ReduceOp.MAX).wait()
        load = self.model.balance.load() if self.model.balance else None
        norm = self.optimizer.step(lr)
        loss_value, norm_value, stop, memory = torch.stack([x.double() for x in (loss, norm, *worst)]).tolist()

        seconds, count = time.perf_counter() - started, train.global_batch_size * train.seq_length
        self.tokens += count
        flops = count * self.config.model.flops_per_token(train.seq_length)
        return {
            "step": self.step,
            "loss": loss_value,
            "grad_norm": norm_value,
            "lr": lr,
            "tokens": self.tokens,
            "step_time_s": seconds,
            "tokens_per_s": count / seconds,
            "mfu": flops / seconds / state.world.size / self.peak.flops,
            "peak_memory_bytes": int(memory),
            "skipped": not math.isfinite(norm_value),
            **(load.metrics() if load else {}),
        }, bool(stop)

    def _count_skips(self, skipped: bool) -> None:
        self._skipped = self._skipped + 1 if skipped else 0
        if skipped:
            logger.warning("Step %d was skipped: its gradient is not finite.", self.step)
        if self._skipped >= self.config.train.max_skipped_steps:
            raise DivergedError(
                f"{self._skipped} steps in a row, up to step {self.step}, had a non-finite gradient. "
                "Lower optimizer.lr, or roll back with train.resume_from and a new output_dir."
            )

    def _due(self, every: int, last: bool) -> bool:
        return every > 0 and (last or self.step % every == 0)
