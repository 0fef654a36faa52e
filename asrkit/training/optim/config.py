"""The optimisers that `--optimizer` can name, their settings, and the learning-rate schedules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded, named, register
from asrkit.training.optim.muon import build_muon
from asrkit.training.optim.weights import Weights

Builder = Callable[[Any, Weights], Sequence[torch.optim.Optimizer]]


def _build_adam(config: Any, weights: Weights) -> list[torch.optim.Optimizer]:
    groups = weights.groups(config.weight_decay)
    return [torch.optim.Adam(groups, betas=config.betas, eps=config.eps, fused=True)]


def _build_adamw(config: Any, weights: Weights) -> list[torch.optim.Optimizer]:
    groups = weights.groups(config.weight_decay)
    return [torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=True)]


def _build_sgd(config: Any, weights: Weights) -> list[torch.optim.Optimizer]:
    return [torch.optim.SGD(weights.groups(config.weight_decay), momentum=config.momentum)]


OPTIMIZERS: dict[str, Builder] = {
    "muon": build_muon,
    "adamw": _build_adamw,
    "adam": _build_adam,
    "sgd": _build_sgd,
    "noam": _build_adam,
}


def register_optimizer(name: str, build: Builder) -> None:
    """Make an optimiser available as `--optimizer name`.

    `build(config, weights)` gets the optimiser's settings (`weight_decay`, `betas`, `eps`, `momentum`) and the
    model's `Weights`. It returns torch optimisers, of which exactly one holds each weight. The trainer sets
    their learning rates, clips the gradient, and saves their state.
    """
    register(OPTIMIZERS, name, build, "an optimiser")


@dataclass(frozen=True)
class OptimizerConfig:
    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {
        "--schedule noam": ("lr_factor",),
        "--schedule not noam": ("learning_rate", "base_rate"),
        "--schedule one_cycle": ("max_lr", "pct_start", "div_factor", "final_div_factor"),
        "--schedule not one_cycle": ("warm_step", "warm_share"),
        "--learning-rate none": ("base_rate",),
        "--warm-share none": ("warm_step",),
        "--optimizer not sgd": ("betas", "eps"),
        "--optimizer not muon|adamw|adam|noam": ("momentum",),  # SGD, or a plugin's
    }

    optimizer: str = named("muon", OPTIMIZERS)
    """muon is Muon for the hidden matrices and AdamW for the other weights. noam is short for adam with
    --schedule noam. Fine-tuning with --init-from takes adamw, unless base_rate is set."""
    schedule: Literal["linear", "cosine", "constant", "noam", "one_cycle"] = "linear"
    """The learning-rate schedule after the warm-up. linear and cosine reach zero as the last epoch ends."""
    learning_rate: float | None = bounded(None, 0)
    """The peak learning rate. If unset, it follows from base_rate, or is 0.0001 with --init-from."""
    base_rate: float | None = bounded(None, 0)
    """A peak learning rate that is scaled down for large runs: by (1,300 / updates)^⅛ and by (1.5 million /
    parameters)^¼, neither above 1. If unset, muon takes 0.008, and other optimisers take a learning_rate of 0.001."""
    warm_step: int | None = bounded(None, 0)
    """Updates over which the learning rate rises from zero. If unset, √(8 · updates) and at most a tenth of the run,
    or 5,000 on the Noam schedule."""
    warm_share: float | None = bounded(None, 0, 1, above=True)
    """Warm up for this share of the run, in place of warm_step."""
    lr_factor: float = bounded(1.0, 0)
    """Noam: learning rate = lr_factor · width^−0.5 · min(step^−0.5, step · warm_step^−1.5)."""
    max_lr: float | None = bounded(None, 0)
    """One-cycle: the peak learning rate, in place of learning_rate and base_rate."""
    pct_start: float = bounded(0.3, 0, 0.99, above=True)
    """One-cycle: the share of the run in which the learning rate rises."""
    div_factor: float = bounded(25.0, 1)
    """One-cycle: the peak learning rate divided by the initial one."""
    final_div_factor: float = bounded(1e4, 1)
    """One-cycle: the initial learning rate divided by the final one."""
    betas: tuple[float, ...] = bounded((0.9, 0.98), 0, 0.99999)
    """The decay rates of Adam's two moments."""
    eps: float = bounded(1e-9, 0, above=True)
    """Added to Adam's denominator."""
    momentum: float = bounded(0.9, 0, 0.99999)
    """SGD's momentum."""
    weight_decay: float | None = bounded(None, 0)
    """Applies to matrices, not to biases and norms, and is decoupled for adamw and muon. If unset, 0.05 for muon and
    1e-6 for other optimisers."""
    grad_clip: float = bounded(5.0, 0)
    """Clip the gradient to this norm. 0 turns clipping off."""
    amp: bool | None = None
    """Mixed precision: bfloat16, or float16 on a GPU without bfloat16. If unset, it is on where it is faster."""

    def __post_init__(self) -> None:
        if len(self.betas) != 2:
            raise AsrkitError("betas must be two numbers, such as 0.9,0.98.")
        if self.weight_decay is None:
            object.__setattr__(self, "weight_decay", 0.05 if self.optimizer == "muon" else 1e-6)


def _cosine(start: float, end: float, fraction: float) -> float:
    """Return the point `fraction` of the way along half a cosine from `start` to `end`."""
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def learning_rate(config: OptimizerConfig, width: int, step: int, fraction: float) -> float:
    """Return the learning rate of the update that follows `step` others, `fraction` of the way through the run.

    >>> learning_rate(OptimizerConfig(schedule="noam", lr_factor=2, warm_step=100), 256, 399, 0.5)
    0.00625
    """
    warmed = (step + 1) / max(1, config.warm_step or 0)
    if config.schedule == "noam":
        return config.lr_factor * (width * (step + 1)) ** -0.5 * min(1.0, warmed**1.5)
    peak = (
        config.max_lr
        if config.schedule == "one_cycle" and config.max_lr is not None
        else config.learning_rate
    )
    assert peak is not None, "make_plan chooses it"
    if config.schedule == "one_cycle":
        first = peak / config.div_factor
        rising = config.pct_start
        if fraction < rising:
            return _cosine(first, peak, fraction / rising)
        return _cosine(peak, first / config.final_div_factor, (fraction - rising) / (1 - rising))
    decay = {"constant": 1.0, "linear": 1 - fraction, "cosine": _cosine(1, 0, fraction)}[config.schedule]
    return peak * min(1.0, warmed) * decay
