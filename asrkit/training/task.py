"""The interface between the trainer and what it trains: a `Task` makes batches, and a `Loss` for each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn


class Metric(NamedTuple):
    """A mean, kept as a sum and its divisor so that it can be added up over batches and ranks."""

    total: Tensor | float
    divisor: Tensor | float
    higher_is_better: bool = False
    """Whether `--best-by` takes the highest value or the lowest."""


@dataclass(frozen=True)
class Loss:
    """One batch's result. Every number is a sum over the batch, and all ranks must give the same names."""

    total: Tensor
    count: Tensor | float
    """The number of items, such as frames, that `total` sums over. The trainer divides by the count of all ranks,
    so the gradient does not depend on how a batch was split."""
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    """Means to log, such as an accuracy."""
    tallies: Mapping[str, Tensor | float] = field(default_factory=dict)
    """Counts to log for each epoch. The count that is named by the task's `work_unit` gives the throughput."""
    shown: Mapping[str, Tensor | str] = field(default_factory=dict)
    """Images, [height, width], and text for TensorBoard, which takes them from each epoch's first batch."""
    _: KW_ONLY
    left_out: Mapping[str, Tensor | float] = field(default_factory=dict)
    """Counts of the items that `total` omits, such as "utterances without a path". Validation warns of any."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """Time spent on parts of the step, such as "in the loss". The log gives each as a share of the epoch."""

    def __post_init__(self) -> None:
        """Accept a pair (total, divisor) for a metric. Such a pair is better when higher only for an accuracy."""
        metrics = {
            name: value if isinstance(value, Metric) else Metric(*value, name.endswith("accuracy"))
            for name, value in self.metrics.items()
        }
        object.__setattr__(self, "metrics", metrics)


class Task(ABC):
    """Set `model`, and write the abstract methods. The other members have defaults."""

    model: nn.Module
    """Holds every parameter, and is already on the rank's device."""
    work_unit: str = "examples"
    """The name of the tally that measures throughput, such as "words"."""
    width: int = 256
    """The model's dimension. Only the Noam schedule uses it."""
    identity: Mapping[str, Any] = MappingProxyType({})
    """What must stay the same when a run is resumed: the model, the loss and the data."""
    metadata: Mapping[str, Any] = MappingProxyType({})
    """Further entries for each checkpoint: whatever is needed, besides the weights, to use the model."""
    unsaved: Collection[str] = ()
    """The entries of the model's `state_dict` that checkpoints leave out. Every start sets them alike."""

    @abstractmethod
    def train_batches(self, epoch: int) -> Sequence[Any]:
        """Return this rank's batches. All ranks have equally many, and a batch depends only on epoch and index."""

    @abstractmethod
    def valid_batches(self) -> Sequence[Any]:
        """Return this rank's batches. All ranks have equally many, and together they count each item once."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any, step: int | None) -> Loss:
        """Run `model`, which wraps `self.model`, on a batch. `step` is None in validation."""

    @abstractmethod
    def hidden_matrices(self) -> Collection[nn.Parameter]:
        """Return the weight matrices between hidden layers. Muon updates these, and Adam the rest."""

    def setup(self) -> None:  # noqa: B027
        """Do the work that `--dry-run` must skip, such as filling a cache or compiling the model.

        It is called once on every rank, before a checkpoint is loaded and before the model is wrapped.
        """

    def rate_factors(self) -> Mapping[nn.Parameter, float]:
        """Return a factor on the learning rate for some of the parameters that are not hidden matrices."""
        return {}

    def follow(self, plan: Any) -> Mapping[str, Any]:
        """Adapt to the run's `Plan` before training, and return the choices for `--dry-run` to print.

        A resumed run gets the number of updates that was planned at its first start.
        """
        return {}

    def recorded(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the settings for `hparams.yml`: the command's `settings`, with any that the task has replaced."""
        return settings

    def describe(self, batch: Any) -> str:
        """Name the items of a training batch, for the warning that it ran out of memory."""
        return "a batch"

    def end_epoch(self, folder: Path, epoch: int, validation: Mapping[str, float]) -> None:  # noqa: B027
        """Called on rank 0 after an epoch's validation, before its checkpoint is saved in `folder`."""


def as_task(task: Any) -> Task:
    """Return `task`. If it has the methods of a `Task` without being one, it first inherits the defaults."""
    if not isinstance(task, Task):
        subclass = type(type(task).__name__, (type(task), Task), {})
        object.__setattr__(task, "__class__", subclass)
    return task
