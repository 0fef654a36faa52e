"""Callbacks: the events of a run, and the built-in callbacks that measure, validate and log it."""

from __future__ import annotations

import logging
import math
import os
import socket
import textwrap
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asrkit.core.progress import log_to_terminal, progress
from asrkit.training import sums
from asrkit.training.experiment import Progress
from asrkit.training.faults import Requests, log_path
from asrkit.training.loading import load
from asrkit.training.ranks import Ranks
from asrkit.training.task import Task

FROM_ANY_RANK = {"from_any_rank": True}
"""Pass it as a log message's `extra` to show the message on the terminal even from a rank other than 0."""
_SECONDS = "seconds"
"""The key of the elapsed time among a step's sums."""
_log = logging.getLogger(__name__)


@dataclass
class Run:
    """What a callback sees. Metrics are over all ranks. Any that a callback adds go to the logs and TensorBoard."""

    task: Task
    ranks: Ranks
    folder: Path
    progress: Progress
    _requests: Requests
    sums: dict[str, float] = field(default_factory=dict)
    """The last step's losses, counts and tallies. A skipped step has none of them."""
    learning_rate: float = 0.0
    gradient_norm: float = 0.0
    recent: dict[str, float] = field(default_factory=dict)
    """On every `log_interval`-th step, the training metrics since the last such step. Otherwise empty."""
    epoch: dict[str, float] = field(default_factory=dict)
    """The training metrics of the epoch so far."""
    valid: dict[str, float] = field(default_factory=dict)
    """The metrics of the last validation."""
    shown: Mapping[str, Tensor | str] = field(default_factory=dict)
    """This rank's images and text for TensorBoard, after an epoch's first step and after validation."""
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    """For `--best-by`: the direction of each metric in `valid`. Lower is better for a metric that is not here."""

    def save(self) -> None:
        """Request a checkpoint after the next step. A request from one rank is enough."""
        self._requests.save = True

    def stop(self) -> None:
        """Request that the run ends, with a checkpoint, after the next step or the current validation."""
        self._requests.stop = True


class Callback:
    """Override any of these methods. They are called on every rank."""

    def on_start(self, run: Run) -> None: ...

    def on_epoch_start(self, run: Run) -> None:
        """Also called when an epoch is resumed."""

    def on_step(self, run: Run) -> None:
        """Called after each update."""

    def on_training_end(self, run: Run) -> None:
        """Called after an epoch's last step, or after the last step before a stop."""

    def on_validation(self, run: Run) -> None:
        """Add metrics to `run.valid` here. It is called at an epoch's end, and every `valid_every_steps`.

        `run.task.model` has the weights that will be saved, and is in evaluation mode.
        """

    def on_epoch_end(self, run: Run) -> None:
        """Called after an epoch's validation and before its checkpoint. `run.progress.best_epoch` is up to date."""

    def on_validation_end(self, run: Run) -> None:
        """The last event of every validation. The model is the best so far if `best_step == step` in `run.progress`."""

    def on_end(self, run: Run) -> None:
        """Also called after an error."""

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values for the checkpoint. On resuming, every rank gets rank 0's."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Measurements(Callback):
    """Times the steps, and turns their sums into `run.recent` and `run.epoch`."""

    def __init__(self, log_interval: int) -> None:
        self._log_interval = log_interval
        self._recent: dict[str, float] = {}
        self._lap_start = 0.0

    def _lap(self, run: Run) -> float:
        """Return the seconds since the last call, and add them to the run's total."""
        now = time.perf_counter()
        seconds = now - self._lap_start
        self._lap_start = now
        run.progress.seconds += seconds
        return seconds

    @staticmethod
    def _metrics(totals: Mapping[str, float], run: Run) -> dict[str, float]:
        return sums.means(totals) | {
            "throughput": totals.get(run.task.work_unit, 0) / totals.get(_SECONDS, 1)
        }

    def on_epoch_start(self, run: Run) -> None:
        self._lap_start = time.perf_counter()
        run.epoch = self._metrics(run.progress.sums, run)

    def on_step(self, run: Run) -> None:
        run.sums[_SECONDS] = self._lap(run)
        sums.add(run.progress.sums, run.sums)
        sums.add(self._recent, run.sums)
        run.epoch = self._metrics(run.progress.sums, run)
        run.recent = {}
        if run.progress.step % self._log_interval == 0 or run.progress.step == 1:
            run.recent = self._metrics(self._recent, run)
            run.recent |= {"learning_rate": run.learning_rate, "gradient_norm": run.gradient_norm}
            self._recent = {}

    def on_validation_end(self, run: Run) -> None:
        self._lap(run)


class Validation(Callback):
    """Computes the task's loss and metrics on its validation set."""

    def __init__(
        self,
        workers: int,
        autocast: Callable[[], AbstractContextManager[Any]],
        before_batch: Callable[[], None],
    ) -> None:
        self._workers = workers
        self._autocast = autocast
        self._before_batch = before_batch

    @torch.no_grad()
    def on_validation(self, run: Run) -> None:
        own_sums: dict[str, Any] = {}
        with closing(load(run.task.valid_batches(), 0, self._workers, run.ranks.device)) as batches:
            for batch in batches:
                self._before_batch()
                with self._autocast():
                    loss = run.task.loss(run.task.model, batch, None)
                if not own_sums:
                    run.shown = loss.shown
                sums.add_loss(own_sums, loss)
                run.higher_is_better |= {
                    name: metric.higher_is_better for name, metric in loss.metrics.items()
                }
        totals = run.ranks.sum(own_sums)
        run.valid |= sums.means(totals)
        for name, count in sums.left_out(totals).items():
            if count:
                _log.warning(
                    f"the validation metrics do not cover the whole set: {count:.0f} {name} left out"
                )


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write. The next checkpoint reports a full disk once, where this would for every message."""


def start_logging(exp_dir: Path, rank: int) -> None:
    """Send all of this rank's messages to its own log file, and rank 0's to the terminal too."""
    path = log_path(exp_dir, rank)
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _LogFile(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("asrkit")
    logger.handlers = [handler]
    log_to_terminal()
    logger.handlers[-1].addFilter(lambda record: rank == 0 or hasattr(record, "from_any_rank"))


def _format_metrics(values: Mapping[str, float]) -> str:
    names = [name for name in values if name not in ("learning_rate", "gradient_norm", "throughput")]
    return ", ".join(f"{name} {values[name]:.4f}" for name in names)


class TextLog(Callback):
    def on_start(self, run: Run) -> None:
        ranks = run.ranks
        process = f"process {os.getpid()} on {socket.gethostname()}"
        _log.debug(f"rank {ranks.rank} of {ranks.world_size} is {process}, {ranks.device}")

    def on_step(self, run: Run) -> None:
        if run.recent:
            _log.debug(
                f"epoch {run.progress.epoch}, step {run.progress.step}: {_format_metrics(run.recent)}, "
                f"rate {run.learning_rate:.3g}, gradient norm {run.gradient_norm:.3g}, "
                f"{run.recent['throughput']:.0f} {run.task.work_unit}/s"
            )

    def on_training_end(self, run: Run) -> None:
        totals = run.progress.sums
        tallies = sums.tallies(totals)
        unit = run.task.work_unit
        seconds = tallies.pop(_SECONDS, math.inf)
        notes = [f"{seconds:.0f} s", f"{run.epoch['throughput']:.0f} {unit}/s"]
        notes += [
            f"{part / run.ranks.world_size / seconds:.1%} {name}"
            for name, part in sums.seconds(totals).items()
        ]
        notes += [f"{count:.0f} {name} left out" for name, count in sums.left_out(totals).items() if count]
        notes += [f"{count:.0f} {name}" for name, count in tallies.items() if count and name != unit]
        _log.info(f"epoch {run.progress.epoch}: training {_format_metrics(run.epoch)} ({', '.join(notes)})")

    def on_epoch_end(self, run: Run) -> None:
        if run.ranks.on_gpu:
            _log.debug(f"this rank's GPU has held up to {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")

    def on_validation_end(self, run: Run) -> None:
        progress = run.progress
        within = f", after step {progress.step}" if progress.position < progress.batches else ""
        best = " (best so far)" if progress.best_step == progress.step else ""
        _log.info(f"epoch {progress.epoch}{within}: validation {_format_metrics(run.valid)}{best}")


class ProgressBar(Callback):
    _bar: Any = None

    def on_epoch_start(self, run: Run) -> None:
        self._bar = progress(
            None,
            f"epoch {run.progress.epoch}",
            run.progress.batches,
            "batches",
            initial=run.progress.position,
            disable=run.ranks.rank > 0,
        )

    def on_step(self, run: Run) -> None:
        speed = f"{run.epoch['throughput']:.0f} {run.task.work_unit}/s"
        self._bar.set_postfix_str(f"loss {run.epoch.get('loss', math.nan):.3f}, {speed}", refresh=False)
        self._bar.update(run.progress.position - self._bar.n)

    def on_training_end(self, run: Run) -> None:
        self._bar.close()

    def on_end(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.close()


class TensorBoard(Callback):
    _board: Any = None

    def on_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._board = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.progress.step + 1)

    def _write(self, group: str, metrics: Mapping[str, float], run: Run) -> None:
        step = run.progress.step
        for name, metric in metrics.items():
            self._board.add_scalar(f"{group}/{name}", metric, step)
        for name, value in run.shown.items():
            if isinstance(value, str):
                # TensorBoard renders Markdown. The indent makes a code block, so the text is shown as it is.
                self._board.add_text(f"{group}/{name}", textwrap.indent(value, "    "), step)
            else:
                image = value.flip(0) - value.min()  # with the first row at the bottom
                image = image / image.max().clamp(min=1e-9)
                self._board.add_image(f"{group}/{name}", image, step, dataformats="HW")

    def on_step(self, run: Run) -> None:
        self._write("train", run.recent, run)

    def on_validation_end(self, run: Run) -> None:
        self._write("valid", run.valid, run)

    def on_end(self, run: Run) -> None:
        if self._board:
            self._board.close()
