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

    def sum(
        self, values: Mapping[str, Tensor | float], size: int = 0, own: Mapping[str, Tensor] | None = None
    ) -> dict[str, float]:
        """Return the sums over all ranks, in one message and with one wait for the device.

        All must give the same names in the same order. With `size`, the message has that many numbers, so a
        rank may leave out the last ones. `own` is read from the device at the same time, and not summed.
        """
        own = own or {}
        parts = [
            torch.as_tensor(value, dtype=torch.float64).detach()
            for value in (*own.values(), *values.values())
        ]
        numbers = torch.stack([part.to(self.device, non_blocking=True) for part in parts])
        numbers = torch.nn.functional.pad(numbers, [0, max(0, size - len(values))])
        self.add(numbers[len(own) :])
        return dict(zip((*own, *values), numbers.tolist()))

    def least(self, value: float) -> float:
        return self.gather(torch.tensor([value], dtype=torch.float64, device=self.device)).min().item()

    def wait(self) -> None:
        """Return when all ranks have got here."""
        self.least(0)

    def fresh_name(self) -> str:
        """Return a name that is the same on all ranks, and new on each call."""
        return f"{self.least(time.time_ns() // 1000):.0f}"
