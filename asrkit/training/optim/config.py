"""The settings of the optimiser, its schedule and its precision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded, named
from asrkit.training.optim.registry import OPTIMIZERS


@dataclass(frozen=True)
class OptimizerConfig:
    optimizer: str = named("noam", OPTIMIZERS)
    """noam is Adam on the Noam schedule. muon takes the hidden matrices, and leaves the rest to AdamW."""
    schedule: Literal["constant", "noam", "cosine", "linear", "one_cycle"] | None = None
    """The course of the learning rate after warm-up; cosine and linear reach zero as the last epoch ends.
    By default noam for the noam optimiser, else constant."""
    learning_rate: float | None = bounded(1e-3, 0)
    """The peak rate; if unset, it follows from base_rate. The Noam schedule takes lr_factor instead."""
    lr_factor: float = bounded(1.0, 0)
    """Noam: rate = lr_factor · width^−0.5 · min(step^−0.5, step · warm_step^−1.5)."""
    warm_step: int | None = bounded(5000, 0)
    """Updates over which the rate rises from zero; if unset, √(8 · updates), and at most a tenth of the run."""
    max_lr: float | None = bounded(None, 0)
    """One-cycle: the peak rate; by default learning_rate."""
    pct_start: float = bounded(0.3, 0, 0.99, above=True)
    """One-cycle: the share of the run in which the rate rises. It takes the place of warm_step."""
    div_factor: float = bounded(25.0, 1)
    """One-cycle: the peak rate over the first one."""
    final_div_factor: float = bounded(1e4, 1)
    """One-cycle: the first rate over the last one."""
    betas: tuple[float, ...] = bounded((0.9, 0.98), 0, 0.99999)
    """Adam's decay of its two moments."""
    eps: float = bounded(1e-9, 0, above=True)
    """Added to Adam's divisor."""
    momentum: float = bounded(0.9, 0, 0.99999)
    """SGD's."""
    weight_decay: float = bounded(1e-6, 0)
    """On matrices, not on biases and norms. Decoupled from the gradient for adamw and muon."""
    grad_clip: float = bounded(5.0, 0)
    """Scale the gradient down to this norm; 0 never does."""
    amp: bool | None = None
    """Mixed precision: bfloat16, or float16 on a GPU without it. By default on where the hardware is
    faster with it."""
    warm_share: float | None = bounded(None, 0, 1, above=True)
    """Warm up for this share of the run, in place of warm_step, however many ranks there are."""
    base_rate: float = bounded(0.008, 0)
    """Without learning_rate: the peak rate for up to 1,300 updates and 1.5 million parameters. Beyond those it
    falls with the eighth root of the updates and the fourth root of the parameters."""

    def __post_init__(self) -> None:
        if len(self.betas) != 2:
            raise AsrkitError("betas must be two numbers, such as 0.9,0.98.")

    @property
    def course(self) -> str:
        return self.schedule or ("noam" if self.optimizer == "noam" else "constant")
