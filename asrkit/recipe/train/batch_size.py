"""Fitting a run into memory: refusing a model that is too large, and choosing the default batch size."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.data.batching import BatchConfig
from asrkit.data.features import FRAME_SHIFT
from asrkit.recipe.train.acceleration import TrainingBlock
from asrkit.recipe.train.batches import TrainingSets
from asrkit.recipe.train.config import TrainConfig
from asrkit.recipe.train.examples import Examples
from asrkit.recipe.train.model_setup import Acceleration
from asrkit.recipe.train.training_model import Targets, TrainingModel
from asrkit.training import Ranks

_PROCESS_BYTES = 2**30
_BYTES_PER_PARAMETER = 24
"""The weight, its gradient, Adam's two moments, and room for copies."""
_LEAST_BYTES_PER_PARAMETER = 12
"""The weight, its gradient and one moment."""
_HEADROOM = 3
"""The advice for a model that does not fit asks for this many times its least memory."""
_FROZEN_BYTES = 4
_GRAPH_BYTES_PER_PARAMETER = 8
"""With CUDA graphs: the graph's own gradient buffer, and the copy that is taken from it."""
_GRAPH_FACTOR = 2
"""CUDA graphs reserve the memory of their activations for good, so that memory counts twice."""
_LONGEST_BATCH = {"cpu": 200.0, "cuda": 600.0}
"""In seconds. Larger batches are no faster, and leave an epoch with too few updates."""
_log = logging.getLogger(__name__)


def _activation_bytes(
    model: nn.Module, frames: int, bins: int, targets: Targets, device: torch.device
) -> int:
    """Return the bytes that one utterance's forward pass saves for the backward pass, in float32."""
    storages: dict[int, Tensor] = {}

    def record(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autograd.graph.saved_tensors_hooks(record, torch.as_tensor),
    ):
        model(torch.zeros(1, frames, bins, device=device), torch.tensor([frames]), targets, None)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())


def _measure_with_checkpointing(blocks: Sequence[TrainingBlock], on: bool, measure: Callable[[], int]) -> int:
    before = [block.checkpointing for block in blocks]
    for block in blocks:
        block.checkpointing = on
    activations = measure()
    for block, was_on in zip(blocks, before):
        block.checkpointing = was_on
    return activations


def _weight_bytes(model: nn.Module, trained_bytes: int) -> int:
    return sum(p.numel() * (trained_bytes if p.requires_grad else _FROZEN_BYTES) for p in model.parameters())


def _too_large_error(
    model: TrainingModel, needed: float, memory: int, remedies: Sequence[str]
) -> AsrkitError:
    parameters = sum(p.numel() for p in model.parameters())
    most = parameters * memory / (_HEADROOM * needed)
    remedies = [
        *remedies,
        f"give each rank {math.ceil((_HEADROOM * needed + _PROCESS_BYTES) / 1e9)} GB",
        "train only some layers, with --frozen-layers or --lora-rank"
        if model.acoustic.is_open
        else "train only some layers, with --freeze",
        f"choose a model of up to about {most / 1e6:,.0f} M parameters",
    ]
    return AsrkitError(
        f"the model does not fit. To train its {parameters / 1e6:,.0f} M parameters takes at least {needed / 1e9:.1f} "
        f"GB, and a rank has {memory / 1e9:.1f}. To make it fit, {'; or '.join(remedies)}."
    )


def move_to_device(model: TrainingModel, ranks: Ranks) -> None:
    """Move the model to the rank's device and log its size. Refuse a model whose weights alone do not fit."""
    needed = _weight_bytes(model, _LEAST_BYTES_PER_PARAMETER)
    memory = ranks.device_memory()
    if needed > memory:
        raise _too_large_error(model, needed, memory, [])
    model.to(ranks.device)

    parameters = sum(weight.numel() for weight in model.parameters())
    frozen = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
    acoustic = model.acoustic
    line = f"{parameters:,} parameters: {acoustic.model_type}"
    if acoustic.output.out_features:
        line += f", {acoustic.output.out_features} tokens"
    _log.info(f"{line}; {frozen:,} are frozen" if frozen else line)
    if note := model.loss.note(ranks.device):
        _log.info(note)


def _seconds_that_fit(
    model: TrainingModel, acceleration: Acceleration, examples: Examples, ranks: Ranks, wanted: float
) -> float:
    """Return the seconds of audio in a batch that fits every rank, extrapolated from one long utterance.

    If that is less than `wanted`, an open encoder's blocks are checkpointed.
    """
    blocks = acceleration.blocks
    long = np.argsort(examples.frames)[len(examples.frames) * 19 // 20]
    frames = int(examples.frames[long])
    targets = model.targets([examples.words[long]], [examples.utterances[long].custom], ranks.device)

    def measure() -> int:
        return model.views * _activation_bytes(
            model, frames, model.acoustic.num_features, targets, ranks.device
        )

    plain = _measure_with_checkpointing(blocks, False, measure)

    def checkpointed() -> float:
        """With checkpointing, the backward pass also holds one block's activations at a time."""
        return _measure_with_checkpointing(blocks, True, measure) + plain / max(1, len(blocks))

    memory = ranks.device_memory()
    graphs = acceleration.config.cuda_graphs and ranks.on_gpu
    per_parameter = _BYTES_PER_PARAMETER + (_GRAPH_BYTES_PER_PARAMETER if graphs else 0)
    free = 0.8 * memory - _PROCESS_BYTES - _weight_bytes(model, per_parameter)

    def seconds_for(activations: float) -> float:
        """The backward pass and the allocator's gaps take about half as much again."""
        return free / (1.5 * activations * (_GRAPH_FACTOR if graphs else 1)) * frames * FRAME_SHIFT

    may_checkpoint = model.acoustic.is_open and not acceleration.config.cuda_graphs
    if may_checkpoint and ranks.minimum(seconds_for(plain)) < wanted:
        _log.info("memory is short, so the backward pass computes each block's activations again")
        for block in blocks:
            block.checkpointing = True
    activations = checkpointed() if any(block.checkpointing for block in blocks) else plain
    least = _weight_bytes(model, _LEAST_BYTES_PER_PARAMETER)
    if least + activations / 2 > memory:  # half precision halves the activations at best
        remedies = ["add --gradient-checkpointing"] if least + checkpointed() <= memory else []
        raise _too_large_error(model, least + activations / 2, memory, remedies)

    seconds = seconds_for(activations)
    longest = _LONGEST_BATCH["cuda" if ranks.on_gpu else "cpu"]
    return ranks.minimum(min(max(10.0, seconds // 10 * 10), longest))


def choose_batches(
    config: BatchConfig, epoch_seconds: float, epochs: int, world_size: int, affordable: Callable[[], float]
) -> BatchConfig:
    """Return `config` with `max_duration` chosen. `affordable` returns the most seconds that fit in memory."""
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


def choose_batch_size(
    config: TrainConfig, sets: TrainingSets, model: TrainingModel, acceleration: Acceleration, ranks: Ranks
) -> BatchConfig:
    """Return the batch settings. An unset size follows the length of the run and the model's memory."""
    wanted = config.speech.batching.min_step_duration / ranks.world_size
    batching = choose_batches(
        config.speech.batching,
        sets.epoch_seconds,
        config.trainer.num_epochs,
        ranks.world_size,
        lambda: _seconds_that_fit(model, acceleration, sets.train, ranks, wanted),
    )
    if batching != config.speech.batching:
        _log.info(f"batches of up to {batching.max_duration:.3g} s a rank; --max-duration sets another size")
    return batching
