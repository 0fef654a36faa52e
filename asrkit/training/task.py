"""What the trainer needs to know about the thing that it trains."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn


class Metric(NamedTuple):
    """A figure as a sum and what to divide it by, so that it can be added up over batches and ranks."""

    total: Tensor | float
    divisor: Tensor | float
    higher_is_better: bool = False
    """The direction in which `--best-by` looks."""


@dataclass(frozen=True)
class Loss:
    """One batch's result. Everything is a sum, so that it can be added up over batches and ranks."""

    total: Tensor
    count: Tensor | float
    """What `total` is summed over. The trainer divides by the count over all ranks, so the gradient does
    not depend on how a batch was split."""
    metrics: Mapping[str, Metric | tuple[Tensor | float, Tensor | float]]
    """Further figures. All ranks must give the same names. A plain pair counts as a `Metric` that is better
    when higher only if its name ends in "accuracy"."""
    tallies: Mapping[str, Tensor | float]
    """Sums that are reported as they are. The task's `work_unit` is one, and gives the throughput. Those
    named `time: ...` are seconds, and are reported as a share of the time. Those named `... left out`
    are a warning in validation."""
    shown: Mapping[str, Tensor | str] = field(default_factory=dict)
    """Two-dimensional pictures and text for TensorBoard, which takes those of each epoch's first batch."""


class Task(Protocol):
    """It may also have three more methods:

    - `rate_factors()` maps some parameters to a factor on their learning rate;
    - `follow(plan)` is called before training, and returns what it chose for `--dry-run` to print. A
      resumed run has the plan's length that it began with;
    - `recorded(settings)` returns the command's settings as they took effect, for `hparams.yml`.
    """

    model: nn.Module
    """Holds every parameter, and is already on the rank's device."""
    work_unit: str

    @property
    def width(self) -> int:
        """The model's width, for the Noam schedule."""

    @property
    def identity(self) -> Mapping[str, Any]:
        """What must not change if a run is to be continued: the model, the loss, the data."""

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What a checkpoint must carry besides the weights for the model to be used."""

    def hidden_matrices(self) -> Collection[nn.Parameter]:
        """The weight matrices between hidden layers, which Muon takes."""

    def train_batches(self, epoch: int) -> Sequence[Any]:
        """This rank's batches, equally many on all ranks. Each is a function of the epoch and its position."""

    def valid_batches(self) -> Sequence[Any]:
        """This rank's batches, equally many on all ranks, which count each item once between them."""

    def loss(self, model: nn.Module, batch: Any, step: int | None) -> Loss:
        """Run `model`, which wraps `self.model`, on a batch. `step` is None in validation."""

    def describe(self, batch: Any) -> str:
        """Name the items of a training batch, for a message."""

    def end_epoch(self, folder: Path, epoch: int, validation: Mapping[str, float]) -> None:
        """Called on rank 0 after the validation that ends an epoch, before the checkpoint is saved in `folder`."""
