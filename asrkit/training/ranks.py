"""This process's rank and device, and the collective operations between ranks."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from asrkit.core.machine import available_memory


@dataclass(frozen=True)
class Ranks:
    """All ranks must call the same methods in the same order."""

    rank: int = 0
    world_size: int = 1
    local_size: int = 1
    """The number of ranks on this machine."""
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    timeout: float = 600.0
    """Seconds that a collective operation waits for the other ranks."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def device_memory(self) -> int:
        """Return the bytes of this rank's GPU, or on a CPU its share of the machine's memory."""
        if self.on_gpu:
            return torch.cuda.get_device_properties(self.device).total_memory
        return available_memory() // self.local_size

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over the ranks, and return it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, stacked."""
        stacked = tensor.expand(self.world_size, *tensor.shape).clone()
        if self.world_size > 1:
            dist.all_gather(list(stacked), tensor)
        return stacked

    def all_to_all(self, rows: Tensor) -> Tensor:
        """Return row `rank` of every rank's `rows`, [world_size, ...]."""
        if self.world_size == 1:
            return rows
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows)
        return received

    def sum(
        self, values: Mapping[str, Tensor | float], size: int = 0, own: Mapping[str, Tensor] | None = None
    ) -> dict[str, float]:
        """Return the sums of `values` over all ranks, with one all-reduce and one device synchronisation.

        All ranks must give the same names in the same order. With `size`, the message is padded with zeros to
        that many numbers, so a rank may omit the last values. `own` is read from the device too, but not summed.
        """
        own = own or {}
        every_value = [*own.values(), *values.values()]
        on_device = {
            place: value.detach()
            for place, value in enumerate(every_value)
            if isinstance(value, Tensor) and not value.is_cpu
        }
        # The numbers that are on the host go to the device in one copy.
        on_host = [0.0 if place in on_device else float(value) for place, value in enumerate(every_value)]
        on_host += [0.0] * (size - len(values))
        numbers = torch.tensor(on_host, dtype=torch.float64).to(self.device, non_blocking=True)
        if on_device:
            places = torch.tensor(list(on_device)).to(self.device, non_blocking=True)
            numbers.index_copy_(0, places, torch.stack([value.double() for value in on_device.values()]))
        self.all_reduce(numbers[len(own) :])
        return dict(zip((*own, *values), numbers.tolist()))

    def minimum(self, value: float) -> float:
        """Return the minimum of `value` over the ranks."""
        own = torch.tensor([value], dtype=torch.float64, device=self.device)
        return self.all_gather(own).min().item()

    def barrier(self) -> None:
        """Return when all ranks have reached this call."""
        self.minimum(0)

    def fresh_name(self) -> str:
        """Return a name that is the same on all ranks, and new on each call."""
        microseconds = time.time_ns() // 1000
        return f"{self.minimum(microseconds):.0f}"
