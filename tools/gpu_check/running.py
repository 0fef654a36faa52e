"""Running parts in processes of their own, so that a crash or a hang ends only the part that has it."""

from __future__ import annotations

import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from tools.gpu_check.parts import Figure, Outcome, Part, Setting

CONTEXT = multiprocessing.get_context("forkserver")
_LONGEST_CAUSE = 200


class Round(NamedTuple):
    """Parts that run at the same time. One that is timed has a round to itself."""

    parts: Sequence[Part]
    seconds: float
    """Its time limit. What earlier rounds have left of theirs is added."""


def _run_part(part: Part, setting: Setting, log_path: Path, figures_path: Path) -> None:
    os.setsid()  # so that all that it starts can be ended with it
    with log_path.open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with figures_path.open("w", encoding="utf-8") as figures:
        for figure in pkgutil.resolve_name(part.function)(setting):
            print(json.dumps(figure), file=figures, flush=True)


class _Running:
    def __init__(self, part: Part, setting: Setting, log_dir: Path) -> None:
        self._name = part.name
        self._log_path = log_dir / f"{part.name}.log"
        self._figures_path = setting.work_dir / f"{part.name}.jsonl"
        self._log_path.write_text("")
        self._figures_path.write_text("")
        self._started = time.monotonic()
        arguments = (part, setting, self._log_path, self._figures_path)
        self.process = CONTEXT.Process(target=_run_part, args=arguments)
        self.process.start()

    def end(self) -> Outcome:
        """End the part and its descendants if they still run, and return what it has found."""
        status = self.process.exitcode
        assert self.process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        lines = self._figures_path.read_text(encoding="utf-8").splitlines()
        figures = [Figure(*json.loads(line)) for line in lines]
        return Outcome(self._name, figures, self._failure(status), time.monotonic() - self._started)

    def _failure(self, status: int | None) -> str:
        if status == 0:
            return ""
        if status is None:
            return "ran out of time"
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}"
        lines = self._log_path.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        return lines[-1][:_LONGEST_CAUSE] if lines else f"ended with status {status}"


def _run_together(
    parts: Sequence[Part], setting: Setting, log_dir: Path, deadline: float
) -> Iterator[Outcome]:
    running: dict[int, _Running] = {}
    try:
        for part in parts:
            started = _Running(part, setting, log_dir)
            running[started.process.sentinel] = started
        while running:
            finished = wait(list(running), max(0, deadline - time.monotonic()))
            for sentinel in list(running):
                if sentinel in finished or not finished:
                    yield running.pop(sentinel).end()
    finally:
        for left in running.values():
            left.end()


def run_rounds(rounds: Sequence[Round], setting: Setting, log_dir: Path) -> Iterator[Outcome]:
    """Yield each part's outcome as it ends. Its output goes to `log_dir`/NAME.log."""
    deadline = time.monotonic()
    failed = set()
    for parts, seconds in rounds:
        deadline += seconds
        ready = []
        for part in parts:
            if part.needs in failed:
                yield Outcome(part.name, [], f"not run, since {part.needs} failed", 0.0)
            else:
                ready.append(part)
        for outcome in _run_together(ready, setting, log_dir, deadline):
            if outcome.failure:
                failed.add(outcome.part)
            yield outcome
