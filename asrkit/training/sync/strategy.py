"""What every strategy does. A strategy of its own needs only `step`, and whatever state that keeps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from asrkit.core.settings import bounded
from asrkit.training.optim.optimization import Optimizer
from asrkit.training.ranks import Ranks


@dataclass(frozen=True)
class StrategyConfig:
    threshold: float = bounded(0.01, 0)
    """compress and asp: an entry is sent once it exceeds this times the size of its weight."""
    tau: int = bounded(5, 1)
    """easgd and easgd_0: steps between a layer's exchanges."""
    powersgd_rank: int = bounded(4, 1)
    """powersgd: the rank of the approximation to each matrix's gradient."""


def flat(tensors: Iterable[Tensor]) -> Tensor:
    """Return a copy of all their entries, end to end."""
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def assign(tensors: Sequence[Tensor], values: Tensor) -> None:
    """Undo `flat`."""
    for tensor, part in zip(tensors, values.split([tensor.numel() for tensor in tensors])):
        tensor.detach().copy_(part.view(tensor.shape))


def nothing(parameters: Iterable[Tensor]) -> Tensor:
    """Return a loss whose gradient is zero for each of `parameters`."""
    return 0 * torch.stack([parameter.sum() for parameter in parameters]).sum()


class Strategy:
    local = False
    """Whether each rank's optimiser takes steps of its own, so that the replicas differ."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        self.model = model
        self.optimizer = optimizer
        self.ranks = ranks
        self.config = config
        self.wrapped = model
        """What a training step calls."""
        self.weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.layout = type(self).__name__
        """Stored state is used only by a strategy with the same layout."""
        self._stored = set(model.state_dict())
        if ranks.world_size > 1:
            for tensor in model.state_dict().values():
                dist.broadcast(tensor, 0)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Return the context for one batch's forward and backward pass."""
        return nullcontext()

    def abandon(self) -> None:
        """Stand in for the passes that this rank could not finish, so that no other rank waits for them."""
        self.optimizer.backward(nothing(self.weights))

    def step(self, step: int, divisor: float, norm: float) -> None:
        """Update the model. This rank's gradient is finite, has the norm `norm`, and is yet to be divided."""
        raise NotImplementedError

    def skip(self) -> None:
        """Forget the gradient. All ranks do so in place of `step`."""
        self.optimizer.discard()

    def agreed_weights(self) -> Tensor | None:
        """Return the flat weights to validate and save, unless they are every replica's own."""
        return None

    def _buffers(self) -> list[Tensor]:
        return [buffer for name, buffer in self.model.named_buffers() if name in self._stored]

    @contextmanager
    def agreed(self) -> Iterator[None]:
        """Give every rank the model to validate and save for a while. Its buffers are the ranks' means."""
        own_values: list[tuple[list[Any], Tensor]] = []
        agreed_weights = self.agreed_weights()
        if agreed_weights is not None:
            own_values.append((self.weights, flat(self.weights)))
            assign(self.weights, agreed_weights)
        buffers = [buffer for buffer in self._buffers() if buffer.is_floating_point()]
        if buffers:
            own_values.append((buffers, flat(buffers)))
            assign(buffers, self.ranks.all_reduce(flat(buffers).double()) / self.ranks.world_size)
        try:
            yield
        finally:
            for tensors, values in own_values:
                assign(tensors, values)

    def state_dict(self) -> dict[str, Any]:
        """Return what this rank needs beside the agreed model and rank 0's optimiser to go on exactly."""
        state: dict[str, Any] = {"buffers": self._buffers(), "scaler": self.optimizer.scaler.state_dict()}
        if self.local:
            state |= {"weights": flat(self.weights), "optimizer": self.optimizer.state_dict()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for buffer, values in zip(self._buffers(), state["buffers"]):
            buffer.copy_(values)
        if state["scaler"]:
            self.optimizer.scaler.load_state_dict(state["scaler"])
        if self.local:
            assign(self.weights, state["weights"])
            self.optimizer.load_state_dict(state["optimizer"])

    def differs(self) -> bool:
        """Return whether `state_dict` holds anything that a checkpoint lacks. All ranks get the same answer."""
        return True
