"""Where the default Conformer's training step spends its time, on batches like LibriSpeech's."""

from __future__ import annotations

import statistics
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from asrkit.training import Callback, Run
from asrkit.training.sums import WAITING
from tools.gpu_check.parts import Figure, Setting
from tools.gpu_check.training import CONFORMER, train

_LOSS_BAR = 0.10
_DATA_BAR = 0.05


class _Stopwatch:
    """Adds up stretches of the device's time, without waiting for the device."""

    def __init__(self, cuda: bool) -> None:
        self._cuda = cuda
        self.marks: list[Any] = []

    def mark(self) -> None:
        """Begin a stretch, or end the one that is open."""
        if self._cuda:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(time.perf_counter())

    def seconds(self) -> float:
        stretches = zip(self.marks[::2], self.marks[1::2])
        if self._cuda:
            torch.cuda.synchronize()
            return sum(start.elapsed_time(end) for start, end in stretches) / 1000
        return sum(end - start for start, end in stretches)


class _Meter(Callback):
    """Lets `warm_up` steps pass, times the next `timed`, and finds where the next `watched` wait for the device."""

    def __init__(self, cuda: bool, timed: int) -> None:
        self.cuda = cuda
        self.warm_up = 20 if cuda else 1
        self.timed = timed
        self.watched = 5 if cuda else 1
        self.figures: list[Figure] = []
        self._loss = _Stopwatch(cuda)
        self._sums: Counter[str] = Counter()
        self._step_seconds: list[float] = []
        self._waits: Counter[str] = Counter()

    @property
    def steps(self) -> int:
        return self.warm_up + self.timed + self.watched

    def on_start(self, run: Run) -> None:
        task: Any = run.task
        losses = task.model.loss.losses

        def timed_losses(*arguments: Any) -> Any:
            self._loss.mark()
            result = losses(*arguments)
            self._loss.mark()
            return result

        task.model.loss.losses = timed_losses

    def on_step(self, run: Run) -> None:
        step = run.progress.step
        if step <= self.warm_up:
            self._loss.marks.clear()
        elif step <= self.warm_up + self.timed:
            self._sums.update(run.sums)
            self._step_seconds.append(run.sums["seconds"])
        if step == self.warm_up + self.timed:
            self.figures += self._timings(run.task.work_unit)
            self._watch_waits()
        if step == self.steps:
            self.figures.append(self._waits_a_step())

    def _timings(self, work_unit: str) -> Iterator[Figure]:
        seconds = sum(self._step_seconds)
        audio = self._sums[work_unit]
        median = 1000 * statistics.median(self._step_seconds)
        slowest = 1000 * max(self._step_seconds)
        steps = (
            f"{self.timed} steps of {audio / self.timed:.0f} s: median {median:.0f} ms, slowest {slowest:.0f}"
        )
        yield Figure("audio-seconds a second", f"{audio / seconds:,.0f} ({steps})")
        if self._sums["steps skipped"]:
            yield Figure("steps skipped", f"{self._sums['steps skipped']:.0f}", "none", False)
        loss = self._loss.seconds() / seconds
        yield Figure("the loss's share of a step", f"{loss:.1%}", f"under {_LOSS_BAR:.0%}", loss < _LOSS_BAR)
        data = self._sums[WAITING] / seconds
        yield Figure(
            "the host's share in fetching data", f"{data:.1%}", f"under {_DATA_BAR:.0%}", data < _DATA_BAR
        )
        if self.cuda:
            yield Figure("memory reserved", f"{torch.cuda.max_memory_reserved() / 1e9:.1f} GB")

    def _watch_waits(self) -> None:
        def note(message: object, category: object, filename: str, line: int, *_: object) -> None:
            if "called a synchronizing" in str(message):
                self._waits[f"{Path(filename).name}:{line}"] += 1

        warnings.simplefilter("always")
        warnings.showwarning = note  # type: ignore[assignment]
        if self.cuda:
            torch.cuda.set_sync_debug_mode("warn")

    def _waits_a_step(self) -> Figure:
        if self.cuda:
            torch.cuda.set_sync_debug_mode("default")
        waits = self._waits.total() / self.watched
        return Figure("host waits a step", f"{waits:g} {' '.join(self._waits)}".strip(), "1", waits == 1)


def _measure(setting: Setting, steps: int, *flags: object) -> Iterator[Figure]:
    meter = _Meter(not setting.cpu, 2 if setting.cpu else steps)
    train(setting, 600, [*CONFORMER, "--enable-musan", "false", *flags], range(meter.steps), [meter])
    yield from meter.figures


def from_features(setting: Setting) -> Iterator[Figure]:
    return _measure(setting, 150)


def from_audio(setting: Setting) -> Iterator[Figure]:
    """Every utterance is read as audio, and half get noise."""
    return _measure(
        setting, 60, "--on-the-fly-feats", "--enable-musan", "--device-features", "--compile", "false"
    )


def with_attention(setting: Setting) -> Iterator[Figure]:
    small = ["--num-decoder-layers", 1, "--decoder-feedforward-dim", 16] if setting.cpu else []
    return _measure(setting, 60, "--att-rate", 0.3, *small, "--compile", "false")
