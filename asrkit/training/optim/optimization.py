"""Optimisers, learning-rate schedules, gradient clipping and mixed precision."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from asrkit.core.compute.machine import faster_in_bfloat16
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded, named
from asrkit.training.optim.registry import OPTIMIZERS
from asrkit.training.optim.weights import Weights
from asrkit.training.ranks import Ranks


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


def _cosine(start: float, end: float, fraction: float) -> float:
    """Return the point `fraction` of the way along half a cosine from `start` to `end`."""
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def learning_rate(config: OptimizerConfig, width: int, step: int, fraction: float) -> float:
    """Return the rate for the update that follows `step` others, `fraction` of the way through the run.

    >>> learning_rate(OptimizerConfig(lr_factor=2, warm_step=100), 256, 399, 0.5)
    0.00625
    """
    assert config.learning_rate is not None and config.warm_step is not None, "make_plan settles both"
    schedule = config.course
    if schedule == "one_cycle":
        peak = config.learning_rate if config.max_lr is None else config.max_lr
        first = peak / config.div_factor
        rising = config.pct_start
        if fraction < rising:
            return _cosine(first, peak, fraction / rising)
        return _cosine(peak, first / config.final_div_factor, (fraction - rising) / (1 - rising))
    warmed = (step + 1) / max(1, config.warm_step)
    if schedule == "noam":
        return config.lr_factor * (width * (step + 1)) ** -0.5 * min(1.0, warmed**1.5)
    decay = {"constant": 1.0, "linear": 1 - fraction, "cosine": _cosine(1, 0, fraction)}[schedule]
    return config.learning_rate * min(1.0, warmed) * decay


def autocast_type(amp: bool | None, device: torch.device) -> torch.dtype | None:
    """Return the half-precision type to compute in, or None for float32. Without `amp`, whichever is faster."""
    if amp is False:
        return None
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if amp or faster_in_bfloat16() else None


def _sharing(ranks: Ranks, local: bool) -> Ranks:
    """Return the ranks that can share out an optimiser's work.

    On a GPU, or between machines, sending a share of the updates would take longer than computing all.
    """
    near = ranks.device.type == "cpu" and ranks.local_size == ranks.world_size
    return ranks if near and not local else Ranks()


class Optimizer:
    """Everything between a summed loss and new weights."""

    def __init__(
        self,
        config: OptimizerConfig,
        model: nn.Module,
        hidden: Collection[nn.Parameter],
        ranks: Ranks,
        local: bool,
        rate_factors: Mapping[nn.Parameter, float] | None = None,
    ) -> None:
        """`local` says that the ranks' gradients differ. `rate_factors` is for parameters outside `hidden`."""
        device = ranks.device
        self._config = config
        self._model = model
        self._device = device
        self._factors = dict(rate_factors or {})
        fast_dtype = torch.bfloat16 if autocast_type(None, device) == torch.bfloat16 else torch.float32
        weights = Weights(list(model.parameters()), hidden, self._factors, _sharing(ranks, local), fast_dtype)
        self._optimizers = OPTIMIZERS[config.optimizer](config, weights)
        self.dtype = autocast_type(config.amp, device)
        # The loss is a sum over thousands of frames, so it needs less scaling than a mean would.
        self.scaler = torch.amp.GradScaler(device.type, init_scale=16.0, enabled=self.dtype == torch.float16)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self.dtype, enabled=self.dtype is not None)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def set_rate(self, rate: float) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                factor = self._factors.get(group["params"][0], 1) if group["params"] else 1
                group["lr"] = rate * factor

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self._model.parameters() if p.grad is not None]

    def unscale(self) -> Tensor:
        """Return the gradient's norm, after undoing the loss scaling. `step` or `discard` must follow."""
        for optimizer in self._optimizers:
            self.scaler.unscale_(optimizer)
        return torch.nn.utils.get_total_norm(self._gradients())

    def step(self, divisor: float, norm: float) -> None:
        """Divide the gradient, whose norm is `norm`, clip it and update."""
        if self._config.grad_clip:
            divisor = max(divisor, norm / self._config.grad_clip)
        torch._foreach_div_(self._gradients(), divisor)
        for optimizer in self._optimizers:
            optimizer.step()
        self.discard()

    def discard(self) -> None:
        self.scaler.update()
        self._model.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """Return only what training has accumulated: the settings come from the command that resumes."""
        return {
            "moments": [each.state_dict()["state"] for each in self._optimizers],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, moments in zip(self._optimizers, state["moments"]):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
