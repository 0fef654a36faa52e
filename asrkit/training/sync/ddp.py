"""Synchronous data parallelism: the gradients are all-reduced at every step."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from asrkit.training.optimization import Optimizer
from asrkit.training.ranks import Ranks


class Ddp:
    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks) -> None:
        self.model, self._optimizer, self._world_size = model, optimizer, ranks.world_size
        self.wrapped: nn.Module = model
        """What a training step calls; `model` is what is validated and saved."""
        if ranks.world_size > 1:
            devices = [ranks.device] if ranks.device.type == "cuda" else None
            self.wrapped = DistributedDataParallel(model, devices, gradient_as_bucket_view=True)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """The context for one batch of a step. Only the last one communicates."""
        if last or not isinstance(self.wrapped, DistributedDataParallel):
            return nullcontext()
        return self.wrapped.no_sync()

    def step(self, count: Tensor) -> Tensor:
        """Update the model from losses that were summed over `count` items on all ranks; return the gradient's norm."""
        # DDP leaves the mean over the ranks.
        return self._optimizer.step(count.clamp(min=1) / self._world_size)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
