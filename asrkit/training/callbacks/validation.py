"""The task's figures on its validation set."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from typing import Any

import torch

from asrkit.training.callbacks.events import Callback, Run
from asrkit.training.loading import load
from asrkit.training.sums import LEFT_OUT, add_loss, means, tallies
from asrkit.training.task import Metric

_log = logging.getLogger(__name__)


class Validation(Callback):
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
        sums: dict[str, Any] = {}
        with closing(load(run.task.valid_batches(), 0, self._workers, run.ranks.device)) as batches:
            for batch in batches:
                self._before_batch()
                with self._autocast():
                    loss = run.task.loss(run.task.model, batch, None)
                if not sums:
                    run.shown = loss.shown
                add_loss(sums, loss)
                for name, metric in loss.metrics.items():
                    if isinstance(metric, Metric):
                        run.higher_is_better[name] = metric.higher_is_better
        totals = run.ranks.sum(sums)
        run.valid |= means(totals)
        for name, count in tallies(totals).items():
            if count and name.endswith(LEFT_OUT):
                _log.warning(f"validation's figures are not those of the whole set: {count:.0f} {name}")
