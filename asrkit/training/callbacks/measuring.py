"""Callbacks that turn a step's sums into figures. Each builds on the one before."""

from __future__ import annotations

import time

from asrkit.training.callbacks.events import Callback, Run
from asrkit.training.sums import add, means

SECONDS = "seconds"


class Timing(Callback):
    def on_epoch_start(self, run: Run) -> None:
        self._mark = time.perf_counter()

    def _lap(self, run: Run) -> float:
        """Return the seconds since the last lap, and add them to the run's."""
        now = time.perf_counter()
        seconds = now - self._mark
        self._mark = now
        run.progress.seconds += seconds
        return seconds

    def on_step(self, run: Run) -> None:
        run.sums[SECONDS] = self._lap(run)

    def on_validation_end(self, run: Run) -> None:
        self._lap(run)


class Metrics(Callback):
    """The loss, and the task's other metrics such as accuracy."""

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._recent: dict[str, float] = {}

    def on_epoch_start(self, run: Run) -> None:
        run.epoch = means(run.progress.sums)

    def on_step(self, run: Run) -> None:
        add(run.progress.sums, run.sums)
        add(self._recent, run.sums)
        run.epoch = means(run.progress.sums)
        run.recent = {}
        if run.progress.step % self._interval == 0 or run.progress.step == 1:
            step = {"learning_rate": run.learning_rate, "gradient_norm": run.gradient_norm}
            run.recent = means(self._recent) | step
            self._recent = {}


class Throughput(Callback):
    """The task's work units a second."""

    def __init__(self) -> None:
        self._recent: dict[str, float] = {}

    def on_epoch_start(self, run: Run) -> None:
        self.on_training_end(run)

    def on_step(self, run: Run) -> None:
        add(self._recent, run.sums)
        self.on_training_end(run)
        if run.recent:
            run.recent["throughput"] = self._recent.get(run.task.work_unit, 0) / self._recent[SECONDS]
            self._recent = {}

    def on_training_end(self, run: Run) -> None:
        sums = run.progress.sums
        run.epoch["throughput"] = sums.get(run.task.work_unit, 0) / sums.get(SECONDS, 1)
