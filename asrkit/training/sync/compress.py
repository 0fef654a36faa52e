"""Sparse gradients: what is too small to send waits in a residual. The replicas stay equal."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from asrkit.training.optim.optimization import Optimizer
from asrkit.training.ranks import Ranks
from asrkit.training.sync.sparse import send_significant
from asrkit.training.sync.strategy import Strategy, StrategyConfig, flat


class Compress(Strategy):
    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        super().__init__(model, optimizer, ranks, config)
        self.residual = torch.zeros_like(flat(self.weights))

    def step(self, step: int, divisor: float, norm: float) -> None:
        gradient = flat(torch.zeros_like(each) if each.grad is None else each.grad for each in self.weights)
        self.residual += gradient / divisor
        mean = send_significant(self.residual, flat(self.weights), self.config.threshold, self.ranks)
        for weight, part in zip(self.weights, mean.split([weight.numel() for weight in self.weights])):
            weight.grad = torch.empty_like(weight).copy_(part.view(weight.shape))
        self.optimizer.step(1.0, mean.norm().item())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"residual": self.residual}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.residual.copy_(state["residual"])
