"""The training loop."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.training.experiment import Experiment, Progress, SavingConfig, write_yaml
from asrkit.training.loading import load
from asrkit.training.optimization import Optimizer, OptimizerConfig, learning_rate
from asrkit.training.ranks import Ranks
from asrkit.training.reporting import WAITING, Meter, Reporter, add_loss
from asrkit.training.sync.ddp import Ddp
from asrkit.training.task import Task

_log = logging.getLogger(__name__)
_MOST_BAD_STEPS = 25


@dataclass(frozen=True)
class TrainerConfig:
    exp_dir: Path = Path("exp")
    """Where checkpoints and logs go. Training into the same folder again continues the run."""
    num_epochs: int = bounded(20, 1)
    """The last epoch; they count from 1."""
    start_epoch: int | None = bounded(None, 1)
    """Go back to the start of this epoch. Later checkpoints are moved aside, not deleted."""
    from_checkpoint: Path | bool | None = None
    """Continue from this checkpoint, moving later ones aside. Alone, the flag insists on continuing from
    the last one, where a run would otherwise start afresh if there is none."""
    max_steps: int | None = bounded(None, 1)
    """Stop, with a checkpoint, when the run has made this many updates."""
    accum_grad: int = bounded(1, 1)
    """Batches in one update."""
    seed: int = bounded(42, 0, 2**32 - 1)
    """Decides the initial weights, the batches, the augmentation and dropout."""
    num_workers: int | None = bounded(None, 0)
    """Processes that load batches for each rank. By default 2 beside a GPU, and none on the CPU."""
    log_interval: int = bounded(50, 1)
    """Updates between entries in the log and in TensorBoard."""
    tensorboard: bool = True
    """Write exp/tensorboard/."""
    saving: SavingConfig = field(default_factory=SavingConfig)
    optimization: OptimizerConfig = field(default_factory=OptimizerConfig)

    def __post_init__(self) -> None:
        if self.start_epoch and self.from_checkpoint:
            raise AsrkitError("start_epoch and from_checkpoint both say where to continue. Keep one.")


class Trainer:
    def __init__(self, task: Task, config: TrainerConfig, ranks: Ranks, settings: Mapping[str, Any]) -> None:
        """`settings` is the whole command's, for the record."""
        self.task, self.config, self.ranks, self.settings = task, config, ranks, dict(settings)
        self.experiment = Experiment(config.exp_dir)
        self.identity = {**task.identity, "optimizer": config.optimization.optimizer}
        self.workers = 2 * (ranks.device.type == "cuda") if config.num_workers is None else config.num_workers
        self.optimizer = Optimizer(config.optimization, task.model, task.hidden_matrices(), ranks)
        self.sync = Ddp(task.model, self.optimizer, ranks)
        self.progress, self.bad_steps = Progress(), 0
        if checkpoint := self.experiment.starting_point(
            config.start_epoch, config.from_checkpoint, self.identity
        ):
            task.model.load_state_dict(checkpoint["model"])
            self.sync.load_state_dict(checkpoint["sync"])
            self.progress = Progress(**checkpoint["progress"])
        if self.progress.best_by != config.saving.best_by:
            self.progress.best_by, self.progress.best_loss = config.saving.best_by, math.inf
        ranks.wait()  # no rank is still reading when rank 0 starts to write
        if (
            ranks.rank == 0
            and (config.start_epoch or isinstance(config.from_checkpoint, Path))
            and not self._done()
        ):
            self.experiment.rewind(self.progress, checkpoint)

    def run(self) -> None:
        config, progress = self.config, self.progress
        if self._done():
            _log.info(
                f"{config.exp_dir} already holds {progress.epoch - 1} epochs and {progress.step} steps. "
                "Raise --num-epochs or --max-steps to go on, or give another --exp-dir."
            )
            return
        if self.ranks.rank == 0:
            write_yaml(config.exp_dir / "hparams.yml", self.settings)
        _log.info(
            f"{'continuing' if progress.step else 'starting'} at epoch {progress.epoch}, step {progress.step}, on "
            f"{self.ranks.world_size} × {self.ranks.device.type} with {torch.get_num_threads()} thread(s) each, in "
            f"{str(self.optimizer.dtype or torch.float32).removeprefix('torch.')}"
        )
        self._check_warm_up()
        unit = self.task.work_unit
        reporter = Reporter(
            config.exp_dir, self.ranks, unit, config.log_interval, config.tensorboard, progress.step
        )
        with closing(reporter):
            while not self._done():
                self._epoch(reporter)
        if self.ranks.rank == 0:
            self.experiment.finish(config.saving)
        _log.info(
            f"finished after {progress.step} steps and {progress.seconds / 60:.1f} minutes; the checkpoint "
            f"is {self.experiment.last_path}"
        )

    def _check_warm_up(self) -> None:
        config = self.config
        steps = config.num_epochs * math.ceil(len(self.task.train_batches(1)) / config.accum_grad)
        if config.optimization.warm_step > steps and config.optimization.course != "one_cycle":
            _log.warning(
                f"warm_step is {config.optimization.warm_step}, but {config.num_epochs} epochs have only about {steps} "
                "updates, so the learning rate never reaches its peak. Lower --warm-step."
            )

    def _done(self) -> bool:
        return self.progress.epoch > self.config.num_epochs or self._out_of_steps()

    def _out_of_steps(self) -> bool:
        return self.progress.step >= (self.config.max_steps or math.inf)

    def _epoch(self, reporter: Reporter) -> None:
        progress, started = self.progress, time.perf_counter()
        batches = self.task.train_batches(progress.epoch)
        # With another batch size or number of ranks, a resumed epoch goes on from the same fraction.
        progress.position = progress.position * len(batches) // max(1, progress.batches)
        progress.batches = len(batches)
        reporter.start_epoch(progress.epoch, progress.position, len(batches))
        self.sync.wrapped.train()
        stream = load(batches, progress.position, self.workers, self.ranks.device)
        while progress.position < len(batches) and not self._out_of_steps():
            self._step(stream, reporter)
        del stream
        info = {"epoch": progress.epoch, "step": progress.step, **reporter.end_training()}

        if progress.position == len(batches):
            figures = self._validate(reporter)
            if progress.best_by not in figures:
                raise AsrkitError(f'best_by must be one of {", ".join(figures)}, not "{progress.best_by}".')
            if best := figures[progress.best_by] < progress.best_loss:
                progress.best_epoch, progress.best_loss = progress.epoch, figures[progress.best_by]
            info |= reporter.validation(progress.step, figures, best)
            if self.ranks.rank == 0:
                self.task.end_epoch(self.config.exp_dir, progress.epoch, figures)
            progress.epoch, progress.position = progress.epoch + 1, 0
        progress.seconds += time.perf_counter() - started
        if self.ranks.rank == 0:
            contents = {
                "model": self.sync.model.state_dict(),
                "sync": self.sync.state_dict(),
                **self.task.metadata,
            }
            contents |= {"identity": self.identity, "settings": self.settings}
            self.experiment.save(
                contents, progress, info | {"seconds": progress.seconds}, self.config.saving, self._done()
            )

    def _step(self, stream: Iterator[Any], reporter: Reporter) -> None:
        config, progress = self.config, self.progress
        # Seeding each step makes dropout a function of the position too: there is no generator to restore.
        _seed(self.ranks.device, config.seed, self.ranks.rank, progress.step)
        batches = min(config.accum_grad, progress.batches - progress.position)
        sums: dict[str, Any] = {"count": 0.0, WAITING: 0.0}
        for index in range(batches):
            asked = time.perf_counter()
            batch = next(stream)
            sums[WAITING] += time.perf_counter() - asked
            with self.sync.accumulating(last=index == batches - 1):
                with self.optimizer.autocast():
                    loss = self.task.loss(self.sync.wrapped, batch, progress.step)
                self.optimizer.backward(loss.total)
            add_loss(sums, loss)
            if progress.position + index == 0:
                reporter.show("train", loss.shown, progress.step + 1)
        totals = self.ranks.sum(sums)
        fraction = (progress.epoch - 1 + progress.position / progress.batches) / config.num_epochs
        rate = learning_rate(config.optimization, self.task.width, progress.step, fraction)
        self.optimizer.set_rate(rate)
        norm = self.sync.step(count=totals[0]).item()
        progress.step += 1
        progress.position += batches
        reporter.step(progress.step, batches, dict(zip(sums, totals.tolist())), rate, norm)

        self.bad_steps = 0 if math.isfinite(norm) else self.bad_steps + 1
        if self.bad_steps:
            _log.warning(f"step {progress.step} was skipped: its gradient is not finite")
        if self.bad_steps >= _MOST_BAD_STEPS:
            raise AsrkitError(
                f"the gradient has not been finite for {self.bad_steps} steps. "
                "Lower the learning rate, or try --amp false."
            )

    @torch.no_grad()
    def _validate(self, reporter: Reporter) -> dict[str, float]:
        self.sync.model.eval()
        sums: dict[str, Any] = {}
        for batch in load(self.task.valid_batches(), 0, self.workers, self.ranks.device):
            with self.optimizer.autocast():
                loss = self.task.loss(self.sync.model, batch, None)
            if not sums:
                reporter.show("valid", loss.shown, self.progress.step)
            add_loss(sums, loss)
        meter = Meter()
        meter.add(dict(zip(sums, self.ranks.sum(sums).tolist())))
        return meter.means()


def _seed(device: torch.device, *numbers: int) -> None:
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
