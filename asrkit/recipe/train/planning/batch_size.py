"""A default batch that fits the rank's memory and the length of the run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.compute.machine import available_memory
from asrkit.core.errors import AsrkitError
from asrkit.data.batches.batching import BatchConfig
from asrkit.data.features import FRAME_SHIFT
from asrkit.recipe.train.acceleration.blocks import TrainingBlock
from asrkit.recipe.train.examples import Examples
from asrkit.recipe.train.training_model import Targets, TrainingModel
from asrkit.training.dry_run import DryRunRanks
from asrkit.training.ranks import Ranks

_PROCESS_BYTES = 2**30
_BYTES_A_PARAMETER = 24
"""The weight, its gradient, Adam's two moments, and room for copies."""
_LEAST_BYTES_A_PARAMETER = 12
"""The weight, its gradient and one moment."""
_ROOM = 3
"""A run is comfortable in this many times the least that it needs."""
_FROZEN_BYTES = 4
_GRAPH_BYTES_A_PARAMETER = 8
"""The gradient as a captured backward pass makes it, and as it leaves it."""
_GRAPH_FACTOR = 2
"""On the activations' memory. Captured passes keep theirs, so that nothing else can use it."""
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


def on_gpu(ranks: Ranks) -> bool:
    """Return whether the ranks train on GPUs, or in a dry run would."""
    return ranks.device.type == "cuda" or (isinstance(ranks, DryRunRanks) and ranks.gpu_bytes > 0)


def _memory(ranks: Ranks) -> int:
    """Return the bytes of one rank's device."""
    if isinstance(ranks, DryRunRanks) and ranks.gpu_bytes:
        return ranks.gpu_bytes
    if ranks.device.type == "cuda":
        return torch.cuda.get_device_properties(ranks.device).total_memory
    return available_memory() // ranks.local_size


def _with_checkpointing(blocks: Sequence[TrainingBlock], on: bool, measure: Callable[[], int]) -> int:
    before = [block.checkpointing for block in blocks]
    for block in blocks:
        block.checkpointing = on
    kept = measure()
    for block, was_on in zip(blocks, before):
        block.checkpointing = was_on
    return kept


def _weight_bytes(model: nn.Module, trained_bytes: int) -> int:
    return sum(p.numel() * (trained_bytes if p.requires_grad else _FROZEN_BYTES) for p in model.parameters())


def _refusal(model: nn.Module, needed: float, memory: int, ways_out: Sequence[str]) -> AsrkitError:
    parameters = sum(p.numel() for p in model.parameters())
    most = parameters * memory / (_ROOM * needed)
    ways_out = [
        *ways_out,
        f"give each rank {math.ceil((_ROOM * needed + _PROCESS_BYTES) / 1e9)} GB",
        "train only some layers, with --freeze",
        f"choose a model of up to about {most / 1e6:,.0f} M parameters",
    ]
    return AsrkitError(
        f"the model does not fit. To train its {parameters / 1e6:,.0f} M parameters takes at least {needed / 1e9:.1f} "
        f"GB, and a rank has {memory / 1e9:.1f}. To make it fit, {'; or '.join(ways_out)}."
    )


def check_weights_fit(model: nn.Module, ranks: Ranks) -> None:
    """Refuse a model that no size of batch would let train."""
    needed = _weight_bytes(model, _LEAST_BYTES_A_PARAMETER)
    memory = _memory(ranks)
    if needed > memory:
        raise _refusal(model, needed, memory, [])


def affordable_duration(
    model: TrainingModel, blocks: Sequence[TrainingBlock], graphs: bool, examples: Examples, ranks: Ranks
) -> float:
    """Return seconds a batch, the same on all ranks, from what a long utterance costs this model."""
    long = np.argsort(examples.frames)[len(examples.frames) * 19 // 20]
    frames = int(examples.frames[long])
    targets = model.targets([examples.words[long]], [examples.utterances[long].custom], ranks.device)

    def measure() -> int:
        return model.views * _kept_for_backward(
            model, frames, model.acoustic.num_features, targets, ranks.device
        )

    plain = _with_checkpointing(blocks, False, measure)

    def checkpointed() -> float:
        """The backward pass has one block's activations at a time."""
        return _with_checkpointing(blocks, True, measure) + plain / max(1, len(blocks))

    kept = checkpointed() if any(block.checkpointing for block in blocks) else plain
    memory = _memory(ranks)
    least = _weight_bytes(model, _LEAST_BYTES_A_PARAMETER)
    if least + kept / 2 > memory:  # half precision halves the activations at best
        ways_out = ["add --gradient-checkpointing"] if least + checkpointed() <= memory else []
        raise _refusal(model, least + kept / 2, memory, ways_out)

    graphs = graphs and on_gpu(ranks)
    per_parameter = _BYTES_A_PARAMETER + (_GRAPH_BYTES_A_PARAMETER if graphs else 0)
    free = 0.8 * memory - _PROCESS_BYTES - _weight_bytes(model, per_parameter)
    # The backward pass and the allocator's gaps take about half as much again.
    seconds = free / (1.5 * kept * (_GRAPH_FACTOR if graphs else 1)) * frames * FRAME_SHIFT
    return ranks.minimum(min(max(10.0, seconds // 10 * 10), _LARGEST["cuda" if on_gpu(ranks) else "cpu"]))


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
