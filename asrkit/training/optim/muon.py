"""Muon (Jordan et al. 2024): Nesterov momentum, with each matrix's update made nearly orthogonal.

torch's own always computes in bfloat16, which takes ten times as long as the rest of a step on a CPU
without it, and takes one matrix at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from asrkit.training.ranks import Ranks

_MOMENTUM = 0.95
_ITERATIONS, _LINEAR, _CUBIC, _QUINTIC = 5, 3.4445, -4.7750, 2.0315
_ADAM_RMS = 0.2
"""Updates are scaled to AdamW's usual size, which lets one rate serve both."""


def _orthogonalized(x: Tensor) -> Tensor:
    """Push the singular values of [matrices, rows, columns ≥ rows] towards 1, by Newton-Schulz iteration."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class Muon(torch.optim.Optimizer):
    def __init__(
        self, matrices: Iterable[nn.Parameter], weight_decay: float, dtype: torch.dtype, sharing: Ranks
    ) -> None:
        """The ranks of `sharing` must have equal gradients, and each iterates on some of the matrices."""
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype, self._sharing = dtype, sharing

    def _updates(self, directions: Tensor) -> Tensor:
        if self._sharing.world_size == 1:
            return _orthogonalized(directions.to(self._dtype))
        own, updates = slice(self._sharing.rank, None, self._sharing.world_size), torch.zeros_like(directions)
        updates[own] = _orthogonalized(directions[own].to(self._dtype))
        dist.all_reduce(updates)
        return updates

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for matrix in (matrix for matrix in group["params"] if matrix.grad is not None):
            state = self.state[matrix]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(matrix)
            direction = matrix.grad.lerp(
                state["momentum_buffer"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM
            )
            by_shape[_wide(matrix).shape].append((_wide(matrix), _wide(direction)))
        for (_, columns), pairs in by_shape.items():
            for (matrix, _), update in zip(pairs, self._updates(torch.stack([pair[1] for pair in pairs]))):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.add_(update, alpha=-group["lr"] * _ADAM_RMS * columns**0.5)
