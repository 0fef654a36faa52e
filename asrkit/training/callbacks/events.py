"""What a callback sees, and when it is called."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from asrkit.training.experiment import Progress
from asrkit.training.launch.interruptions import Requests
from asrkit.training.ranks import Ranks
from asrkit.training.task import Task


@dataclass
class Run:
    """Figures are over all ranks. A callback may add its own, and the logs and TensorBoard then show them."""

    task: Task
    ranks: Ranks
    folder: Path
    progress: Progress
    _requests: Requests
    sums: dict[str, float] = field(default_factory=dict)
    """The last step's losses, counts and tallies; empty if it was skipped."""
    learning_rate: float = 0.0
    gradient_norm: float = 0.0
    recent: dict[str, float] = field(default_factory=dict)
    """Training figures since the last report, on the steps that are to be reported. Otherwise empty."""
    epoch: dict[str, float] = field(default_factory=dict)
    """Training figures of the epoch so far."""
    valid: dict[str, float] = field(default_factory=dict)
    """The last validation's figures."""
    shown: Mapping[str, Tensor | str] = field(default_factory=dict)
    """This rank's pictures and text, after an epoch's first step and after validation."""
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    """The direction of the figures in `valid` that have said theirs. A callback says it here for its own."""

    def save(self) -> None:
        """Ask for a checkpoint after the next step. One rank's asking is enough."""
        self._requests.save = True

    def stop(self) -> None:
        """Ask to end the run, with a checkpoint, after the next step or with this validation."""
        self._requests.stop = True


class Callback:
    """Override any of these. They run on every rank."""

    def on_start(self, run: Run) -> None: ...

    def on_epoch_start(self, run: Run) -> None:
        """Also called when an epoch is resumed."""

    def on_step(self, run: Run) -> None:
        """After each update."""

    def on_training_end(self, run: Run) -> None:
        """After an epoch's last step, or the last before a stop."""

    def on_validation(self, run: Run) -> None:
        """`run.task.model` is now the model that will be saved, in evaluation mode. Add to `run.valid`.

        It is called at an epoch's end, and every `valid_every_steps`.
        """

    def on_epoch_end(self, run: Run) -> None:
        """The same model, before the epoch's checkpoint; `run.progress.best_epoch` is up to date."""

    def on_validation_end(self, run: Run) -> None:
        """The last event of every validation. The model is the best so far if `run.progress.best_step` is its step."""

    def on_end(self, run: Run) -> None:
        """Also called after an error."""

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values for the checkpoint. Rank 0's come back to all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
