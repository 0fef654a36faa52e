"""From a summed loss to new weights: mixed precision, gradient clipping and the optimiser's step."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from asrkit.core.compute.machine import faster_in_bfloat16
from asrkit.training.optim.config import OptimizerConfig
from asrkit.training.optim.registry import OPTIMIZERS
from asrkit.training.optim.weights import Weights
from asrkit.training.ranks import Ranks


def autocast_type(amp: bool | None, device: torch.device) -> torch.dtype | None:
    """Return the half-precision type to compute in, or None for float32. Without `amp`, whichever is faster."""
    if amp is False:
        return None
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if amp or faster_in_bfloat16() else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Return the context for `autocast_type`. It caches no cast weight, since a captured pass must cast anew."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def prefers_bfloat16(device: torch.device) -> bool:
    """Return whether bfloat16 is the faster type to compute in. Unlike float16, it needs no loss scaling."""
    return autocast_type(None, device) == torch.bfloat16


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
        self._parameters = list(model.parameters())
        self._device = device
        self._factors = dict(rate_factors or {})
        fast_dtype = torch.bfloat16 if prefers_bfloat16(device) else torch.float32
        weights = Weights(list(self._parameters), hidden, self._factors, _sharing(ranks, local), fast_dtype)
        self._optimizers = OPTIMIZERS[config.optimizer](config, weights)
        self.dtype = autocast_type(config.amp, device)
        # The loss is a sum over thousands of frames, so it needs less scaling than a mean would.
        self.scaler = torch.amp.GradScaler(device.type, init_scale=16.0, enabled=self.dtype == torch.float16)

    def autocast(self) -> torch.autocast:
        return autocast(self._device, self.dtype)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def set_rate(self, rate: float) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                factor = self._factors.get(group["params"][0], 1) if group["params"] else 1
                group["lr"] = rate * factor

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self._parameters if p.grad is not None]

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
        for optimizer in reversed(self._optimizers):  # Muon comes last, and gives a GPU the most to do
            optimizer.step()
        self.discard()

    def discard(self) -> None:
        self.scaler.update()
        for parameter in self._parameters:
            parameter.grad = None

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
