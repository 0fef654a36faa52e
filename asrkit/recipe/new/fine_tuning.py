"""Choosing how an open model is fine-tuned: what is frozen, the rates and the epochs, and what that costs here."""

from __future__ import annotations

import math
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asrkit.core.devices import choose_device
from asrkit.core.machine import available_memory, faster_in_bfloat16, num_threads
from asrkit.core.progress import readable_size
from asrkit.inference.model import Model
from asrkit.inference.torch_network import TorchNetwork
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.recipe.new.suggestions import Choice, Facts, choose_conditions, choose_epochs, choose_loss

_BYTES_PER_TRAINED_WEIGHT = 20
_BYTES_PER_FROZEN_WEIGHT = 2
_OTHER_BYTES = 2e9
"""The memory of the libraries, the head and a batch's activations."""
_EFFICIENCY = 0.45
"""Training reaches about this share of the speed of one large matrix product."""


class Machine(NamedTuple):
    name: str
    """Such as "2 cores"."""
    memory: float
    """Bytes, of the GPU if there is one."""
    disk: float
    """Free bytes in the recipe's folder."""
    flops: float
    """Operations per second in a large matrix product, at the precision of training."""

    @classmethod
    def measure(cls, folder: Path) -> Machine:
        device = choose_device(strict=False)
        if device.type == "cpu":
            name = "1 core" if num_threads() == 1 else f"{num_threads()} cores"
            memory, size = available_memory(), 1024
            dtype = torch.bfloat16 if faster_in_bfloat16() else torch.float32
            clock, threads = time.process_time, num_threads()  # other programs on the machine do not count
        else:
            name, size, dtype = "one GPU", 4096, torch.float16
            clock, threads = time.perf_counter, 1
            memory = torch.cuda.get_device_properties(device).total_memory
        matrix = torch.ones(size, size, dtype=dtype, device=device)
        seconds = []
        for _ in range(10):
            start = clock()
            (matrix @ matrix)[0, 0].item()
            seconds.append((clock() - start) / threads)
        return cls(name, memory, shutil.disk_usage(folder).free, 2 * size**3 / min(seconds))


class EncoderSize(NamedTuple):
    layers: int
    width: int
    layer_weights: int
    frame_rate: float
    """Frames per second."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> EncoderSize:
        """Read a Hugging Face config.json, so that a model's cost is known before its weights are downloaded."""
        config = config.get("encoder_config", config)
        layers = config.get("encoder_layers") or config["num_hidden_layers"]
        width = config.get("d_model") or config["hidden_size"]
        if "subsampling_factor" in config:  # a Conformer's layer has twice the weights of a Transformer's
            return cls(layers, width, 24 * width**2, 100 / config["subsampling_factor"])
        return cls(layers, width, 12 * width**2, 50)

    @classmethod
    def of(cls, model: Model) -> EncoderSize:
        encoder = model.network.config.encoder
        return cls.from_config(encoder.description)._replace(layers=encoder.num_layers)


class FineTuningPlan(NamedTuple):
    """The settings of train.py that decide the cost. On a GPU, train.py itself trains the frozen layers too."""

    num_encoder_layers: int
    frozen_layers: int
    lora_rank: int
    kept_copies: int
    num_epochs: int
    schedule: list[Choice]
    """The learning rates, and any other settings. They replace those of `choose_training`."""
    freeze_on_gpu: bool = False


def _plan_own_head(facts: Facts, size: EncoderSize) -> FineTuningPlan:
    schedule = [
        Choice("learning_rate", 0.003, "of the adapters; Parakeet's weights are large"),
        Choice("head_lr_factor", 0.1, "for the predictor and the joint network"),
        Choice("output_lr_factor", 0.1, "for a CTC layer"),
        Choice("encoder_lr_factor", 0.05, "for the encoder's own weights, which a GPU trains"),
        Choice("min_step_duration", 40, "seconds of speech in an update"),
    ]
    # An accent is learnt in the middle layers, so a CPU's time goes into more layers, and not into more epochs.
    epochs = choose_epochs(facts, at_one_hour=1.6, fewest=1).value
    return FineTuningPlan(size.layers, size.layers // 3, 32, 1, epochs, schedule)


def _plan_new_head(facts: Facts, size: EncoderSize) -> FineTuningPlan:
    epochs = choose_epochs(facts, at_one_hour=8.5, fewest=2).value
    if size.frame_rate >= 50:  # wav2vec2 and Whisper
        schedule = [
            Choice("learning_rate", 1e-4, "a higher rate damages a pretrained encoder"),
            Choice("output_lr_factor", 50, "the new output layer has to catch up"),
        ]
        return FineTuningPlan(size.layers, size.layers * 2 // 3, 0, 1, epochs, schedule)
    # For new tokens, Parakeet's 8th layer is as good as its 16th, so a CPU does without the upper layers.
    layers = size.layers if facts.gpu else min(size.layers, 10)
    seconds = min(35, max(10, round(60 * facts.hours)))
    schedule = [
        Choice("optimizer", "muon"),
        Choice("base_rate", 0.021, "of the adapters and the new layers; a longer run gets a lower rate"),
        Choice("encoder_lr_factor", 0.15, "for the encoder's own weights, which a GPU trains"),
        Choice("output_lr_factor", 1),
        Choice("min_step_duration", seconds, "seconds of speech in an update"),
        Choice("time_stretch", 0.1, "the augmented copies are one faster and one slower"),
        Choice("frequency_stretch", 0.08),
        Choice("frequency_mask_bins", 15),
        Choice("time_masks_per_second", 1),
        Choice("time_mask_frames", 8),
    ]
    return FineTuningPlan(layers, max(0, layers - 4), 32, 3, epochs, schedule)


class Cost(NamedTuple):
    seconds: float
    memory: float
    disk: float
    """Bytes."""


def estimate_cost(plan: FineTuningPlan, facts: Facts, size: EncoderSize, machine: Machine) -> Cost:
    if facts.gpu and not plan.freeze_on_gpu:
        plan = plan._replace(frozen_layers=0, lora_rank=0)
    trained_layers = plan.num_encoder_layers - plan.frozen_layers
    frames = 3600 * facts.hours * size.frame_rate
    # A pass forward takes 2 operations a weight, and so does each of the gradients of the inputs and the weights.
    passes = plan.frozen_layers * (plan.kept_copies or plan.num_epochs)
    passes += trained_layers * plan.num_epochs * (2 if plan.lora_rank else 3)
    bytes_per_weight = _BYTES_PER_FROZEN_WEIGHT if plan.lora_rank else _BYTES_PER_TRAINED_WEIGHT
    return Cost(
        seconds=2 * size.layer_weights * frames * passes / (_EFFICIENCY * machine.flops),
        memory=_OTHER_BYTES + bytes_per_weight * trained_layers * size.layer_weights,
        disk=2 * size.width * frames * plan.kept_copies if plan.frozen_layers else 0,
    )


def plan_fine_tuning(facts: Facts, size: EncoderSize, own_head: bool, machine: Machine) -> FineTuningPlan:
    """Return the plan for the corpus, with more layers frozen and fewer copies kept if the machine is too small."""
    plan = (_plan_own_head if own_head else _plan_new_head)(facts, size)

    def cost() -> Cost:
        return estimate_cost(plan, facts, size, machine)

    if facts.gpu and cost().memory > machine.memory:
        plan = plan._replace(freeze_on_gpu=True)
    while cost().memory > machine.memory and plan.frozen_layers < plan.num_encoder_layers - 1:
        plan = plan._replace(frozen_layers=plan.frozen_layers + 1)
    while cost().disk > machine.disk and plan.kept_copies:
        plan = plan._replace(kept_copies=plan.kept_copies - 1)
    return plan


def readable_time(seconds: float) -> str:
    """Round an estimate up, to no more digits than it deserves.

    >>> readable_time(20), readable_time(1300), readable_time(9000), readable_time(400_000)
    ('5 minutes', '25 minutes', '2.5 hours', '5 days')
    """
    if seconds <= 90 * 60:
        return f"{5 * math.ceil(seconds / 300)} minutes"
    if seconds <= 48 * 3600:
        return f"{math.ceil(seconds / 1800) / 2:g} hours"
    return f"{math.ceil(seconds / 86_400):,} days"


def describe_plan(plan: FineTuningPlan, facts: Facts, size: EncoderSize, machine: Machine) -> str:
    cost = estimate_cost(plan, facts, size, machine)
    trained = f"layers {plan.frozen_layers + 1} to {plan.num_encoder_layers}"
    if facts.gpu and not plan.freeze_on_gpu:
        trained = f"all {plan.num_encoder_layers} layers"
    elif plan.lora_rank:
        trained = f"adapters in {trained}"
    disk = f" and {readable_size(cost.disk)} of disk" if cost.disk else ""
    return (
        f"training {trained} for {plan.num_epochs} epoch(s) will take about {readable_time(cost.seconds)} on "
        f"{machine.name}, with {readable_size(cost.memory)} of memory{disk}"
    )


def choose_training(plan: FineTuningPlan, facts: Facts, tokens: str, initial: Model) -> list[list[Choice]]:
    """Return the settings of train.py, in paragraphs."""
    model = [
        Choice("model_type", "huggingface"),
        Choice("num_encoder_layers", plan.num_encoder_layers, "the head reads this layer"),
        Choice("frozen_layers", plan.frozen_layers, "on a CPU these run once, and their output is kept"),
        Choice(
            "kept_copies", plan.kept_copies, "of that output. One is clean, so augmentation needs more, or 0"
        ),
        Choice("lora_rank", plan.lora_rank, "of the adapters in the other layers; 0 trains those in full"),
    ]
    if plan.freeze_on_gpu:
        model.append(Choice("freeze_on_gpu", True, "the whole model's training does not fit this GPU"))
    schedule = [
        Choice("optimizer", "adamw"),
        Choice("min_step_duration", 10, "seconds of speech in an update; few epochs need small batches"),
        Choice("num_epochs", plan.num_epochs),
    ]
    schedule = list({choice.key: choice for choice in (*schedule, *plan.schedule)}.values())
    if tokens == PRETRAINED:
        head = [Choice(*each, "the model's own head") for each in initial.network.head_settings.items()]
    else:
        head = choose_loss(facts, tokens, initial if isinstance(initial.network, TorchNetwork) else None)
    is_augmented = facts.gpu or plan.kept_copies != 1
    return [model, head, schedule, choose_conditions() if is_augmented else []]
