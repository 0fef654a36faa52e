"""This process's place among the ranks, and the exchanges between them."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """All ranks must call the same methods in the same order."""

    rank: int = 0
    world_size: int = 1
    local_size: int = 1
    """The number of ranks on this machine."""
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    timeout: float = 600.0
    """Seconds that an exchange waits for the other ranks."""

    def add(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over the ranks, and return it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, stacked."""
        stacked = tensor.expand(self.world_size, *tensor.shape).clone()
        if self.world_size > 1:
            dist.all_gather(list(stacked), tensor)
        return stacked

    def deal(self, rows: Tensor) -> Tensor:
        """Send row r to rank r, and return the rows that came here."""
        if self.world_size == 1:
            return rows
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows)
        return received

    def sum(self, values: Mapping[str, Tensor | float]) -> dict[str, float]:
        """Return the sums over all ranks, in one message. All must give the same names in the same order."""
        parts = [torch.as_tensor(value, dtype=torch.float64).detach() for value in values.values()]
        sums = self.add(torch.stack([part.to(self.device, non_blocking=True) for part in parts]))
        return dict(zip(values, sums.tolist()))

    def least(self, value: float) -> float:
        return self.gather(torch.tensor([value], dtype=torch.float64, device=self.device)).min().item()

    def wait(self) -> None:
        """Return when all ranks have got here."""
        self.least(0)

    def fresh_name(self) -> str:
        """Return a name that is the same on all ranks, and new on each call."""
        return f"{self.least(time.time_ns() // 1000):.0f}"
