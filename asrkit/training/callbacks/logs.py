"""The logs and the progress bar."""

from __future__ import annotations

import logging
import math
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from asrkit.core.progress import log_to_terminal, progress
from asrkit.training.callbacks.events import Callback, Run
from asrkit.training.callbacks.measuring import SECONDS
from asrkit.training.sums import TIME, tallies

FROM_ANY_RANK = {"from_any_rank": True}
"""As a message's `extra`: only this rank knows it, so it goes to the terminal whatever the rank."""
_log = logging.getLogger(__name__)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the next checkpoint, and not by every message."""


def log_path(folder: Path, rank: int) -> Path:
    return folder / "log" / f"log-train-{rank}"


def start_logging(folder: Path, rank: int) -> None:
    """Send all of this rank's messages to its own file, and rank 0's to the terminal too."""
    (folder / "log").mkdir(parents=True, exist_ok=True)
    handler = _LogFile(log_path(folder, rank), encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("asrkit")
    logger.handlers = [handler]
    log_to_terminal()
    logger.handlers[-1].addFilter(lambda record: rank == 0 or hasattr(record, "from_any_rank"))


def _listed(values: Mapping[str, float]) -> str:
    """Return the loss and the metrics as a line of text."""
    names = [name for name in values if name not in ("learning_rate", "gradient_norm", "throughput")]
    return ", ".join(f"{name} {values[name]:.4f}" for name in names)


class RankLog(Callback):
    """Says in each rank's file which process it is, for whoever has to find it."""

    def on_start(self, run: Run) -> None:
        ranks = run.ranks
        process = f"process {os.getpid()} on {socket.gethostname()}"
        _log.debug(f"rank {ranks.rank} of {ranks.world_size} is {process}, {ranks.device}")

    def on_epoch_end(self, run: Run) -> None:
        if run.ranks.device.type == "cuda":
            _log.debug(f"this rank's GPU has held up to {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


class TextLog(Callback):
    def on_step(self, run: Run) -> None:
        if run.recent:
            _log.debug(
                f"epoch {run.progress.epoch}, step {run.progress.step}: {_listed(run.recent)}, "
                f"rate {run.learning_rate:.3g}, gradient norm {run.gradient_norm:.3g}, "
                f"{run.recent['throughput']:.0f} {run.task.work_unit}/s"
            )

    def on_training_end(self, run: Run) -> None:
        counted = tallies(run.progress.sums)
        unit = run.task.work_unit
        seconds = counted.pop(SECONDS, math.inf)
        notes = [f"{seconds:.0f} s", f"{run.epoch['throughput']:.0f} {unit}/s"]
        for name, value in counted.items():
            if name.startswith(TIME):
                notes.append(f"{value / run.ranks.world_size / seconds:.1%} {name.removeprefix(TIME)}")
            elif value and name != unit:
                notes.append(f"{value:.0f} {name}")
        _log.info(f"epoch {run.progress.epoch}: training {_listed(run.epoch)} ({', '.join(notes)})")

    def on_validation_end(self, run: Run) -> None:
        progress = run.progress
        within = f", after step {progress.step}" if progress.position < progress.batches else ""
        best = " (best so far)" if progress.best_step == progress.step else ""
        _log.info(f"epoch {progress.epoch}{within}: validation {_listed(run.valid)}{best}")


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
