"""The trainer's settings."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.training.experiment import SavingConfig
from asrkit.training.optim.config import OptimizerConfig
from asrkit.training.placement import LaunchConfig
from asrkit.training.sync import SyncConfig

OF_ONE_START = frozenset(
    {
        "exp_dir",
        "start_epoch",
        "from_checkpoint",
        "max_steps",
        "num_workers",
        "dry_run",
        "gpu_memory",
        "origin",
    }
    | {each.name for each in fields(LaunchConfig)}
)
"""The settings that say how to start this time. A later start does not take them over, or report them as changed."""


@dataclass(frozen=True)
class TrainerConfig:
    exp_dir: Path = Path("exp")
    """Where checkpoints and logs go. Training into the same folder again continues the run."""
    num_epochs: int = bounded(20, 1)
    """The number of epochs, which count from 1."""
    start_epoch: int | None = bounded(None, 1)
    """Go back to the start of this epoch. Later checkpoints are moved aside, not deleted. 1 begins a new run, which
    takes over none of the stored settings."""
    from_checkpoint: Path | bool | None = None
    """Continue from this checkpoint, moving later ones aside. Without a value: continue from
    the last checkpoint, and fail if there is none."""
    max_steps: int | None = bounded(None, 1)
    """Stop, with a checkpoint, when the run has made this many updates."""
    accum_grad: int = bounded(1, 1)
    """Accumulate the gradients of this many batches for each update."""
    seed: int = bounded(42, 0, 2**32 - 1)
    """The random seed of the initial weights, the batches, the augmentation and dropout."""
    num_workers: int | None = bounded(None, 0)
    """Processes that load batches for each rank. If unset, none for a CPU. For a GPU, the rank's
    cores less one, from 1 to 8."""
    log_interval: int = bounded(50, 1)
    """Updates between entries in the log and in TensorBoard."""
    tensorboard: bool = True
    """Write exp/tensorboard/."""
    max_bad_steps: int = bounded(25, 1)
    """Stop when this many steps in a row were skipped, because the loss was not finite or memory ran out."""
    saving: SavingConfig = field(default_factory=SavingConfig)
    """Checkpoints and validation."""
    optimization: OptimizerConfig = field(default_factory=OptimizerConfig)
    """Optimiser and learning rate."""
    syncing: SyncConfig = field(default_factory=SyncConfig)
    """Ranks and machines."""

    def __post_init__(self) -> None:
        if self.start_epoch and self.from_checkpoint:
            raise AsrkitError("start_epoch and from_checkpoint both say where to continue. Keep one.")
