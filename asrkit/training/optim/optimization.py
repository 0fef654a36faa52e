"""From a summed loss to new weights: mixed precision, gradient clipping and the optimiser's step."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from asrkit.core.machine import faster_in_bfloat16
from asrkit.training.optim.config import OPTIMIZERS, OptimizerConfig
from asrkit.training.optim.weights import Weights
from asrkit.training.ranks import Ranks


def autocast_type(amp: bool | None, device: torch.device) -> torch.dtype | None:
    """Return the half-precision type to compute in, or None for float32. If `amp` is None, the faster of the two."""
    if amp is False:
        return None
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if amp or faster_in_bfloat16() else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Return the autocast context. It caches no cast weights, since a CUDA graph must cast at each replay."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def prefers_bfloat16(device: torch.device) -> bool:
    """Return whether bfloat16 is the faster type to compute in. Unlike float16, it needs no loss scaling."""
    return autocast_type(None, device) == torch.bfloat16


def _sharing(ranks: Ranks, local: bool) -> Ranks:
    """Return the ranks among which an optimiser may divide its work.

    On a GPU, or between machines, exchanging the updates would take longer than computing them all on each rank.
    """
    on_one_cpu = ranks.device.type == "cpu" and ranks.local_size == ranks.world_size
    return ranks if on_one_cpu and not local else Ranks()


class Optimizer:
    """Runs the backward pass, clips the gradient and steps the torch optimisers."""

    def __init__(
        self,
        config: OptimizerConfig,
        model: nn.Module,
        hidden: Collection[nn.Parameter],
        ranks: Ranks,
        local: bool,
        rate_factors: Mapping[nn.Parameter, float] | None = None,
    ) -> None:
        """With `local`, each rank has its own gradient. `rate_factors` is for parameters outside `hidden`."""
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

    def set_lr(self, lr: float) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                factor = self._factors.get(group["params"][0], 1) if group["params"] else 1
                group["lr"] = lr * factor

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
        for optimizer in reversed(self._optimizers):  # Muon first: its long kernels keep a GPU busy meanwhile
            optimizer.step()
        self.discard()

    def discard(self) -> None:
        self.scaler.update()
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Return the moments and the loss scale. A resumed run takes the hyperparameters from its settings."""
        return {
            "moments": [each.state_dict()["state"] for each in self._optimizers],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, moments in zip(self._optimizers, state["moments"]):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
