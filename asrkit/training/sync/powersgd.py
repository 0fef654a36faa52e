"""DDP with torch's PowerSGD hook (Vogels et al. 2019): low-rank gradients, with the error carried over."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.futures import Future

from asrkit.training.optim.optimization import Optimizer
from asrkit.training.ranks import Ranks
from asrkit.training.sync.ddp import Ddp
from asrkit.training.sync.strategy import StrategyConfig

_DENSE_STEPS = 10
_MEMORIES = ("error_dict", "p_memory_dict", "q_memory_dict")


class PowerSgd(Ddp):
    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        super().__init__(model, optimizer, ranks, config)
        self.layout += f" of rank {config.powersgd_rank}"
        # The epsilon keeps a matrix whose gradient is zero from becoming NaN.
        self._state = PowerSGDState(None, config.powersgd_rank, _DENSE_STEPS, orthogonalization_epsilon=1e-8)
        self._good = self._snapshot()

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        reduced = powerSGD_hook(self._state, bucket)
        if self.ranks.device.type == "cpu":
            reduced.wait()  # gloo's threads could start two buckets' later messages in either order
        return reduced

    def _snapshot(self) -> dict[str, Any]:
        """Return a copy of what the hook carries from one step to the next."""
        snapshot: dict[str, Any] = {"iter": self._state.iter}
        for name in _MEMORIES:
            memory = getattr(self._state, name)
            snapshot[name] = {key: each.clone() for key, each in memory.items()}
        return snapshot

    def _restore(self) -> None:
        self._state.iter = self._good["iter"]
        self._state.rng = np.random.RandomState(0)
        for name in _MEMORIES:
            memory = {key: each.to(self.ranks.device, copy=True) for key, each in self._good[name].items()}
            setattr(self._state, name, memory)

    def step(self, step: int, divisor: float, norm: float) -> None:
        super().step(step, divisor, norm)
        self._good = self._snapshot()

    def skip(self) -> None:
        """The hook has already taken the bad gradient into its error and its factors."""
        super().skip()
        self._restore()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"powersgd": self._good}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._good = state["powersgd"]
        self._restore()

    def differs(self) -> bool:
        return True
