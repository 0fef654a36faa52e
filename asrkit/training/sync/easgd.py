"""Elastic averaging (Zhang et al. 2015). The centre is what is validated and saved.

With d = x − centre on each rank: x −= αd and centre += α Σ d. A layer is a module with weights of its own,
and layer i exchanges when (step + i) mod tau = 0. Each rank holds a slice of the centre.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from asrkit.training.optim.optimization import Optimizer
from asrkit.training.ranks import Ranks
from asrkit.training.sync.strategy import Strategy, StrategyConfig, assign, flat

_PULL = 0.9
"""α times the number of ranks."""


class Easgd(Strategy):
    local = True
    staggered = True

    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        super().__init__(model, optimizer, ranks, config)
        self.layout += f" with tau {config.tau}"
        layers: dict[str, int] = {}
        self._due: dict[int, list[Tensor]] = defaultdict(list)
        """The weights that exchange at each step mod tau."""
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                layer = layers.setdefault(name.rpartition(".")[0], len(layers))
                turn = -layer % config.tau if self.staggered else 0
                self._due[turn].append(weight)
        self.centre = {turn: self._sliced(weights)[ranks.rank].clone() for turn, weights in self._due.items()}

    def _sliced(self, weights: list[Tensor]) -> Tensor:
        """Return [ranks, entries / ranks]: the weights, padded with zeros and cut into a slice for each rank."""
        values = flat(weights)
        slices = self.ranks.world_size
        return nn.functional.pad(values, [0, -len(values) % slices]).view(slices, -1)

    def step(self, step: int, divisor: float, norm: float) -> None:
        self.optimizer.step(divisor, norm)
        turn = step % self.config.tau
        if turn in self.centre:
            weights = self._due[turn]
            own = self._sliced(weights)
            centre = self.ranks.all_gather(self.centre[turn])
            pull = _PULL / self.ranks.world_size * (own - centre)
            entries = sum(weight.numel() for weight in weights)
            assign(weights, (own - pull).view(-1)[:entries])
            self.centre[turn] += self.ranks.all_to_all(pull).sum(0)

    def agreed_weights(self) -> Tensor:
        parts: dict[int, Tensor] = {}
        for turn, weights in self._due.items():
            sizes = [weight.numel() for weight in weights]
            whole = self.ranks.all_gather(self.centre[turn]).view(-1)[: sum(sizes)]
            for weight, part in zip(weights, whole.split(sizes)):
                parts[id(weight)] = part
        return flat(parts[id(weight)] for weight in self.weights)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"centre": self.centre}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for turn, values in self.centre.items():
            values.copy_(state["centre"][turn])
