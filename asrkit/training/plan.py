"""The plan of a run: how many updates it has, and the warm-up and the learning rate that suit that number."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from asrkit.training.config import TrainerConfig
from asrkit.training.optim.config import OptimizerConfig, learning_rate
from asrkit.training.task import Task

_MUON_BASE_LR = 0.008
_OTHER_OPTIMIZERS_LR = 1e-3
_NOAM_WARM_STEP = 5000
_BASE_UPDATES = 1300
_BASE_PARAMETERS = 1.5e6
"""`base_rate` is the peak learning rate of runs and models up to these sizes, on which it can be tuned in minutes."""


@dataclass(frozen=True)
class Plan:
    """A run's length as planned at its first start, and the warm-up and the peak learning rate that follow from it."""

    epochs: int
    updates_per_epoch: int
    parameters: int
    """The number of trained parameters."""
    optimization: OptimizerConfig
    """The settings, with `warm_step` and `learning_rate` as numbers."""

    @property
    def updates(self) -> int:
        return self.epochs * self.updates_per_epoch

    @property
    def warmup_updates(self) -> int:
        if self.optimization.schedule == "one_cycle":
            return round(self.optimization.pct_start * self.updates)
        return self.optimization.warm_step or 0

    def lr_at(self, width: int, step: int, epochs_done: float, num_epochs: int) -> float:
        """Return the learning rate. More epochs than were planned stretch its decay, but not its rise."""
        rising = self.optimization.pct_start * min(1.0, self.epochs / num_epochs)
        optimization = dataclasses.replace(self.optimization, pct_start=rising)
        return learning_rate(optimization, width, step, epochs_done / num_epochs)


def choose_warm_up(updates: int) -> int:
    """Return √(8 · updates) to two digits, and at most a tenth of the run.

    >>> [choose_warm_up(updates) for updates in (5, 100, 1250, 20_000, 200_000)]
    [1, 10, 100, 400, 1300]
    """
    rounded = int(float(f"{math.sqrt(8 * updates):.2g}"))
    return max(1, min(rounded, updates // 10))


def choose_peak_lr(base_rate: float, updates: int, parameters: int) -> float:
    """Return the peak learning rate, to two digits: lower for a longer run and for a larger model.

    The fourth root of the parameters grows as the square root of the width, as in the Noam schedule.

    >>> choose_peak_lr(0.008, 1150, 1_200_000), choose_peak_lr(0.008, 20_000, 33_000_000)
    (0.008, 0.0026)
    """
    for_length = min(1.0, _BASE_UPDATES / updates) ** (1 / 8)
    for_size = min(1.0, _BASE_PARAMETERS / max(1, parameters)) ** (1 / 4)
    return float(f"{base_rate * for_length * for_size:.2g}")


def _fill_plan(asked: OptimizerConfig, epochs: int, updates_per_epoch: int, parameters: int) -> Plan:
    updates = max(1, epochs * updates_per_epoch)
    warm_step = asked.warm_step
    if asked.warm_share:
        warm_step = math.ceil(asked.warm_share * updates)
    elif warm_step is None:
        warm_step = _NOAM_WARM_STEP if asked.schedule == "noam" else choose_warm_up(updates)
    lr = asked.learning_rate
    if lr is None and asked.base_rate is not None:
        lr = choose_peak_lr(asked.base_rate, updates, parameters)
    elif lr is None and asked.optimizer == "muon":
        lr = choose_peak_lr(_MUON_BASE_LR, updates, parameters)
    elif lr is None:
        lr = _OTHER_OPTIMIZERS_LR
    optimization = dataclasses.replace(asked, warm_step=warm_step, learning_rate=lr)
    return Plan(epochs, updates_per_epoch, parameters, optimization)


def make_plan(config: TrainerConfig, batches_per_epoch: int, parameters: int) -> Plan:
    """Return the plan of a new run. The warm-up and the learning rate, if unset, follow from its length."""
    updates_per_epoch = math.ceil(batches_per_epoch / config.accum_grad)
    return _fill_plan(config.optimization, config.num_epochs, updates_per_epoch, parameters)


def plan_task(
    task: Task, config: TrainerConfig, stored: Mapping[str, int] | None = None
) -> tuple[Plan, dict[str, Any]]:
    """Return the task's plan, and the task's own choices for `--dry-run` to print.

    `stored` is the `plan` entry of the checkpoint that is continued.
    """
    parameters = sum(p.numel() for p in task.model.parameters() if p.requires_grad)
    if stored:
        plan = _fill_plan(config.optimization, stored["epochs"], stored["updates_per_epoch"], parameters)
    else:
        plan = make_plan(config, len(task.train_batches(1)), parameters)
    return plan, dict(task.follow(plan))
