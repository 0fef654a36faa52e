"""A default batch that fits the rank's memory and the length of the run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.compute.machine import available_memory
from asrkit.data.batches.batching import BatchConfig
from asrkit.data.features import FRAME_SHIFT
from asrkit.recipe.train.examples import Examples
from asrkit.recipe.train.training_model import Targets, TrainingModel
from asrkit.training.dry_run import ImaginedRanks
from asrkit.training.ranks import Ranks

_PROCESS_BYTES = 2**30
_BYTES_A_PARAMETER = 24
"""The weight, its gradient, Adam's two moments, and room for copies."""
_LARGEST = {"cpu": 200.0, "cuda": 600.0}
"""Seconds. Larger batches are no faster, and leave an epoch with too few updates."""


def _kept_for_backward(
    model: nn.Module, frames: int, bins: int, targets: Targets, device: torch.device
) -> int:
    """Return the bytes that one utterance's forward pass keeps, in float32."""
    storages: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autograd.graph.saved_tensors_hooks(note, torch.as_tensor),
    ):
        model(torch.zeros(1, frames, bins, device=device), torch.tensor([frames]), targets, None)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())


def _memory(ranks: Ranks) -> tuple[str, int]:
    """Return the kind of one rank's device, and its bytes."""
    if isinstance(ranks, ImaginedRanks) and ranks.gpu_bytes:
        return "cuda", ranks.gpu_bytes
    if ranks.device.type == "cuda":
        return "cuda", torch.cuda.get_device_properties(ranks.device).total_memory
    return "cpu", available_memory() // ranks.local_size


def affordable_duration(model: TrainingModel, bins: int, examples: Examples, ranks: Ranks) -> float:
    """Return seconds a batch, the same on all ranks, from what a long utterance costs this model."""
    long = np.argsort(examples.frames)[len(examples.frames) * 19 // 20]
    frames = int(examples.frames[long])
    targets = model.targets([examples.words[long]], [examples.utterances[long].custom], ranks.device)
    kept = model.views * _kept_for_backward(model, frames, bins, targets, ranks.device)
    kind, memory = _memory(ranks)
    parameters = sum(p.numel() for p in model.parameters())
    free = 0.8 * memory - _PROCESS_BYTES - _BYTES_A_PARAMETER * parameters
    # The backward pass and the allocator's gaps take about half as much again.
    seconds = free / (1.5 * kept) * frames * FRAME_SHIFT
    return ranks.minimum(min(max(10.0, seconds // 10 * 10), _LARGEST[kind]))


def choose_batches(
    config: BatchConfig, epoch_seconds: float, epochs: int, world_size: int, affordable: Callable[[], float]
) -> BatchConfig:
    """Return `config` with the seconds of one rank's batch settled. `affordable` returns the most that fit."""
    seconds = config.max_duration
    if not (config.max_duration or config.batch_size):
        seconds = affordable()
        if config.target_updates:
            step_seconds = max(config.min_step_duration, epochs * epoch_seconds / config.target_updates)
            seconds = min(seconds, step_seconds / world_size)
    if config.fewest_batches:
        share = epoch_seconds / (config.fewest_batches * world_size)
        seconds = min(share, seconds or np.inf)
    return dataclasses.replace(config, max_duration=seconds)
