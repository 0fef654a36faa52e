"""The progress bar, the logs and TensorBoard."""

from __future__ import annotations

import logging
import math
import textwrap
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from asrkit.core.progress import log_to_terminal, progress
from asrkit.training.ranks import Ranks
from asrkit.training.task import Loss

_log = logging.getLogger(__name__)
_METRIC, _DIVISOR, _TIME = "metric:", "divisor:", "time: "
WAITING = f"{_TIME}waiting for data"


def start_logging(folder: Path, rank: int) -> None:
    """Send all of this rank's messages to its own file, and rank 0's to the terminal too."""
    (folder / "log").mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(folder / "log" / f"log-train-{rank}", encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("asrkit")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.handlers = [handler]
    if rank == 0:
        log_to_terminal()


def add_loss(sums: dict[str, Any], loss: Loss) -> None:
    values = {"count": loss.count, **loss.tallies}
    for name, (total, divisor) in {"loss": (loss.total, loss.count), **loss.metrics}.items():
        values |= {_METRIC + name: total, _DIVISOR + name: divisor}
    for name, value in values.items():
        sums[name] = sums.get(name, 0.0) + (value.detach() if isinstance(value, Tensor) else value)


class Meter:
    """Adds up sums over all ranks, and times them."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self._start = time.perf_counter()

    def add(self, sums: Mapping[str, float]) -> None:
        for name, value in sums.items():
            self.sums[name] += value

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def means(self) -> dict[str, float]:
        divisors = {
            key.removeprefix(_DIVISOR): value for key, value in self.sums.items() if key.startswith(_DIVISOR)
        }
        return {
            name: self.sums[_METRIC + name] / value if value else math.nan for name, value in divisors.items()
        }


def _listed(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in values.items())


class Reporter:
    def __init__(
        self, folder: Path, ranks: Ranks, work_unit: str, interval: int, tensorboard: bool, step: int
    ) -> None:
        self._ranks, self._unit, self._interval = ranks, work_unit, interval
        self._board: Any = None
        self._bar: Any = None
        if tensorboard and ranks.rank == 0:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def _plot(self, group: str, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items() if self._board else ():
            self._board.add_scalar(f"{group}/{name}", value, step)

    def show(self, group: str, shown: Mapping[str, Tensor | str], step: int) -> None:
        for name, value in shown.items() if self._board else ():
            if isinstance(value, str):
                # TensorBoard reads Markdown. Indented, the user's text is a block of code, and stays text.
                self._board.add_text(f"{group}/{name}", textwrap.indent(value, "    "), step)
            else:
                picture = value.flip(0) - value.min()
                self._board.add_image(
                    f"{group}/{name}", picture / picture.max().clamp(min=1e-9), step, dataformats="HW"
                )

    def start_epoch(self, epoch: int, done: int, batches: int) -> None:
        self._epoch, self._whole, self._recent = epoch, Meter(), Meter()
        self._bar = progress(
            None, f"epoch {epoch}", batches, "batches", initial=done, disable=self._ranks.rank > 0
        )

    def step(self, step: int, batches: int, sums: Mapping[str, float], rate: float, norm: float) -> None:
        self._rate = rate
        self._whole.add(sums)
        self._recent.add(sums)
        speed = self._whole.sums[self._unit] / self._whole.seconds
        self._bar.set_postfix_str(
            f"loss {self._whole.means()['loss']:.3f}, {speed:.0f} {self._unit}/s", refresh=False
        )
        self._bar.update(batches)
        if step % self._interval == 0 or step == 1:
            speed = self._recent.sums[self._unit] / self._recent.seconds
            means = self._recent.means()
            _log.debug(
                f"epoch {self._epoch}, step {step}: {_listed(means)}, rate {rate:.3g}, "
                f"gradient norm {norm:.3g}, {speed:.0f} {self._unit}/s"
            )
            self._plot(
                "train", means | {"learning_rate": rate, "gradient_norm": norm, "throughput": speed}, step
            )
            self._recent = Meter()

    def end_training(self) -> dict[str, float]:
        """Log what this epoch's steps added up to, and return it."""
        self._bar.close()
        meter, seconds = self._whole, self._whole.seconds
        speed = meter.sums[self._unit] / seconds
        notes = [f"{speed:.0f} {self._unit}/s"]
        for name, value in meter.sums.items():
            if name.startswith(_TIME):
                notes.append(f"{value / self._ranks.world_size / seconds:.1%} {name.removeprefix(_TIME)}")
            elif value and name not in ("count", self._unit) and not name.startswith((_METRIC, _DIVISOR)):
                notes.append(f"{value:.0f} {name}")
        _log.info(
            f"epoch {self._epoch}: training {_listed(meter.means())} ({seconds:.0f} s, {', '.join(notes)})"
        )
        return {f"train_{name}": value for name, value in meter.means().items()} | {
            "learning_rate": self._rate,
            "throughput": speed,
        }

    def validation(self, step: int, figures: Mapping[str, float], best: bool) -> dict[str, float]:
        _log.info(f"epoch {self._epoch}: validation {_listed(figures)}{' (best so far)' if best else ''}")
        self._plot("valid", figures, step)
        return {f"valid_{name}": value for name, value in figures.items()}

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._board:
            self._board.close()
