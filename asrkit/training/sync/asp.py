"""Approximate synchronous parallel: Gaia's significance filter (Hsieh et al. 2017).

A replica is the common weights plus its own changes that it has not yet sent. The model that is validated
and saved is the replicas' mean: what all would hold if everything were sent.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from asrkit.training.optim.optimization import Optimizer
from asrkit.training.ranks import Ranks
from asrkit.training.sync.sparse import send_significant
from asrkit.training.sync.strategy import Strategy, StrategyConfig, assign, flat


class Asp(Strategy):
    local = True

    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        super().__init__(model, optimizer, ranks, config)
        self.common = flat(self.weights)

    def step(self, step: int, divisor: float, norm: float) -> None:
        self.optimizer.step(divisor, norm)
        own = flat(self.weights)
        unsent = own - self.common
        self.common += send_significant(unsent, own, self.config.threshold, self.ranks)
        assign(self.weights, unsent.add_(self.common))

    def agreed_weights(self) -> Tensor:
        return self.ranks.all_reduce(flat(self.weights)) / self.ranks.world_size

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"common": self.common}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.common.copy_(state["common"])
