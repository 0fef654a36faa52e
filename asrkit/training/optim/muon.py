"""Muon (Jordan et al. 2024): Nesterov momentum, with each matrix's update made nearly orthogonal.

torch's own always computes in bfloat16, which takes ten times as long as the rest of a step on a CPU
without it, and takes one matrix at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from asrkit.training.optim.weights import Weights
from asrkit.training.ranks import Ranks

_MOMENTUM = 0.95
_ITERATIONS = 5
_LINEAR = 3.4445
_CUBIC = -4.7750
_QUINTIC = 2.0315
_ADAM_RMS = 0.2
"""Updates are scaled to AdamW's usual size, which lets one rate serve both."""
_CPU_VALUES_AT_ONCE = 2**20
"""A CPU takes matrices in batches that stay in its cache. A GPU takes all of one shape, in fewer launches."""


def _orthogonalize(x: Tensor) -> Tensor:
    """Return [matrices, rows, columns ≥ rows] with its singular values near 1, by Newton-Schulz iteration.

    Each iteration is X ← aX + (bG + cG²) X, with G = X Xᵀ.
    """
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        x = torch.baddbmm(x, polynomial, x, beta=_LINEAR)
    return x


def _is_tall(matrix: Tensor) -> bool:
    return matrix.shape[0] > matrix.shape[1]


class Muon(torch.optim.Optimizer):
    def __init__(
        self, matrices: Iterable[nn.Parameter], weight_decay: float, dtype: torch.dtype, sharing: Ranks
    ) -> None:
        """The ranks of `sharing` divide the Newton-Schulz iterations among them, so their gradients must be equal."""
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = dtype
        self._sharing = sharing

    def _directions(self, matrices: list[Tensor]) -> Sequence[Tensor]:
        """Return the gradients with Nesterov's momentum, which it also updates."""
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        gradients: list[Any] = [matrix.grad for matrix in matrices]
        momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        return torch._foreach_lerp(gradients, momenta, _MOMENTUM)

    def _updates(self, directions: Tensor) -> Tensor:
        """Return `directions`, [matrices, rows, columns], made nearly orthogonal."""
        if self._sharing.world_size == 1:
            return _orthogonalize(directions.to(self._dtype))
        own = slice(self._sharing.rank, None, self._sharing.world_size)
        updates = torch.zeros_like(directions)
        updates[own] = _orthogonalize(directions[own].to(self._dtype))
        dist.all_reduce(updates)
        return updates

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        matrices = [matrix for matrix in group["params"] if matrix.grad is not None]
        if not matrices:
            return
        by_shape: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for matrix, direction in zip(matrices, self._directions(matrices)):
            by_shape[tuple(sorted(matrix.shape))].append(
                (matrix, direction.T if _is_tall(matrix) else direction)
            )
        torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        for (rows, columns), pairs in by_shape.items():
            pairs.sort(key=lambda pair: _is_tall(pair[0]))
            count = len(pairs)
            if matrices[0].is_cpu:
                count = max(1, _CPU_VALUES_AT_ONCE // (rows * columns)) * self._sharing.world_size
            for first in range(0, len(pairs), count):
                self._apply(pairs[first : first + count], group["lr"] * _ADAM_RMS * columns**0.5)

    def _apply(self, pairs: list[tuple[Tensor, Tensor]], rate: float) -> None:
        """Update each matrix along its direction. The directions have one shape, and tall matrices come last."""
        alike, directions = zip(*pairs)
        updates = self._updates(torch.stack(directions))
        wide = sum(not _is_tall(matrix) for matrix in alike)
        # _foreach takes a list in one kernel only if the updates have the weights' type and layout.
        parts = [part for part in (updates[:wide], updates[wide:].mT) if len(part)]
        parts = [part.to(alike[0].dtype, memory_format=torch.contiguous_format, copy=True) for part in parts]
        torch._foreach_add_(alike, [update for part in parts for update in part], alpha=-rate)


def build_muon(config: Any, weights: Weights) -> list[torch.optim.Optimizer]:
    """Return AdamW for all but the hidden matrices, and Muon for those."""
    groups = weights.groups(config.weight_decay, without=weights.hidden)
    adamw = torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=True)
    if not weights.hidden:
        return [adamw]
    return [adamw, Muon(weights.hidden, config.weight_decay, weights.fast_dtype, weights.sharing)]
