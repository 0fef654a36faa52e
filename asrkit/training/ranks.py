"""This process's place among the ranks, and sums across them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_size: int = 1
    """The number of ranks on this machine."""
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)

    def sum(self, values: Mapping[str, Tensor | float]) -> Tensor:
        """Return the sums over all ranks, in order, in one message and without waiting for the device."""
        parts = [torch.as_tensor(value, dtype=torch.float64).detach() for value in values.values()]
        sums = torch.stack([part.to(self.device, non_blocking=True) for part in parts])
        if self.world_size > 1:
            dist.all_reduce(sums)
        return sums

    def least(self, value: float) -> float:
        tensor = torch.tensor(value, dtype=torch.float64, device=self.device)
        if self.world_size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return tensor.item()

    def wait(self) -> None:
        """Return when all ranks have got here."""
        self.least(0)
