"""The task's figures on its validation set."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from typing import Any

import torch

from asrkit.training.callbacks.events import Callback, Run
from asrkit.training.loading import load
from asrkit.training.sums import add_loss, means


class Validation(Callback):
    def __init__(
        self,
        workers: int,
        autocast: Callable[[], AbstractContextManager[Any]],
        before_batch: Callable[[], None],
    ) -> None:
        self._workers, self._autocast, self._before_batch = workers, autocast, before_batch

    @torch.no_grad()
    def on_validation(self, run: Run) -> None:
        sums: dict[str, Any] = {}
        with closing(load(run.task.valid_batches(), 0, self._workers, run.ranks.device)) as batches:
            for batch in batches:
                self._before_batch()
                with self._autocast():
                    loss = run.task.loss(run.task.model, batch, None)
                run.shown = run.shown if sums else loss.shown
                add_loss(sums, loss)
        run.valid |= means(run.ranks.sum(sums))
