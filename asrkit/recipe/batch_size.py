"""A default batch that fits the rank's memory."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.machine import available_memory
from asrkit.data.features import FRAME_SHIFT
from asrkit.recipe.examples import Examples
from asrkit.training.ranks import Ranks

_PROCESS_BYTES = 2**30
_BYTES_A_PARAMETER = 24
"""The weight, its gradient, Adam's two moments, and room for copies."""
_LARGEST = {"cpu": 200.0, "cuda": 600.0}
"""Seconds. Larger batches are no faster, and leave an epoch with too few updates."""


def _kept_for_backward(
    model: nn.Module, frames: int, bins: int, words: np.ndarray, device: torch.device
) -> int:
    """Return the bytes that one utterance's forward pass keeps, in float32."""
    storages: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autograd.graph.saved_tensors_hooks(note, torch.as_tensor),
    ):
        model(torch.zeros(1, frames, bins, device=device), torch.tensor([frames]), [words], None)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())


def affordable_duration(model: nn.Module, bins: int, examples: Examples, ranks: Ranks) -> float:
    """Return seconds a batch, the same on all ranks, from what a long utterance costs this model."""
    device, long = ranks.device, np.argsort(examples.frames)[len(examples.frames) * 19 // 20]
    probe = int(examples.frames[long])
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = available_memory() // ranks.local_size
    free = 0.8 * memory - _PROCESS_BYTES - _BYTES_A_PARAMETER * sum(p.numel() for p in model.parameters())
    # The backward pass and the allocator's gaps take about half as much again.
    seconds = (
        free
        / (1.5 * _kept_for_backward(model, probe, bins, examples.words[long], device))
        * probe
        * FRAME_SHIFT
    )
    return ranks.least(min(max(10.0, seconds // 10 * 10), _LARGEST[device.type]))
