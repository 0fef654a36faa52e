"""Training only a part of an open encoder: frozen layers, and low-rank adapters (Hu et al. 2021) on the others."""

from __future__ import annotations

import logging
from typing import NamedTuple

import torch
from torch import nn

from asrkit.core.errors import AsrkitError
from asrkit.inference.model import Model
from asrkit.models.acoustic import AcousticModel, ModelConfig
from asrkit.models.encoders.open_encoder import OpenEncoder
from asrkit.recipe.train.adapting import ENCODER, UPSAMPLER, AdaptConfig

_LARGEST_ON_CPU = 400e6
_TRAINED_ON_CPU = 110e6
"""By default a CPU trains a larger encoder only in its top layers, of this many weights."""
_log = logging.getLogger(__name__)


class Freezing(NamedTuple):
    """The settings of the same names, as they hold on the run's device."""

    frozen_layers: int = 0
    lora_rank: int = 0
    kept_copies: int = 0

    @property
    def is_partial(self) -> bool:
        return bool(self.frozen_layers or self.lora_rank)


def choose_freezing(config: AdaptConfig, initial: Model, model: ModelConfig, on_gpu: bool) -> Freezing:
    if not model.is_open:
        if config.frozen_layers or config.lora_rank:
            raise AsrkitError(
                f"frozen_layers and lora_rank are for Parakeet, Whisper and wav2vec2, and {initial.name} is a "
                f"{model.model_type}. Name the parts that are not to be trained with --freeze."
            )
        return Freezing()
    if on_gpu and not config.freeze_on_gpu:
        if config.frozen_layers or config.lora_rank:
            _log.info("a GPU trains the whole encoder; with --freeze-on-gpu, it trains what a CPU does")
        return Freezing()

    first_layer = (ENCODER + "layers.0.", ENCODER + "encoder.layers.0.")
    weights = initial.network.weights.items()
    layer_size = sum(weight.numel() for name, weight in weights if name.startswith(first_layer))
    layers = model.encoder.num_layers
    frozen = config.frozen_layers
    if frozen is None:
        is_large = layers * layer_size > _LARGEST_ON_CPU and not (config.lora_rank or config.freeze)
        frozen = layers - int(_TRAINED_ON_CPU // layer_size) if is_large else 0
    if frozen > layers:
        raise AsrkitError(f"frozen_layers is {frozen}, and the encoder has only {layers} layer(s). Lower it.")
    copies = int(not on_gpu) if config.kept_copies is None else config.kept_copies
    return Freezing(frozen, config.lora_rank if frozen < layers else 0, copies if frozen else 0)


def freeze_encoder(encoder: OpenEncoder, freezing: Freezing) -> None:
    """Freeze the front end and the first layers. With adapters, freeze all the pretrained weights."""
    encoder.requires_grad_(False)
    trained: list[nn.Module] = [encoder.upsampler] if encoder.upsampler else []
    if not freezing.lora_rank:
        trained += [*encoder.pretrained_layers()[freezing.frozen_layers :], encoder.final_norm()]
    nn.ModuleList(trained).requires_grad_(True)


def add_adapters(encoder: OpenEncoder, freezing: Freezing) -> None:
    """Make each linear map W of the layers above the frozen ones W + B·A, where B starts as zeros."""
    try:
        import peft
    except ImportError:
        raise AsrkitError("For lora_rank, install asrkit's extra huggingface, or: pip install peft") from None
    layers = nn.ModuleList(encoder.pretrained_layers()[freezing.frozen_layers :])
    names = [f"{index}.{name}" for index, layer in enumerate(layers) for name in encoder.linear_layers(layer)]
    rank = freezing.lora_rank
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names), layers)


def untrained_names(acoustic: AcousticModel) -> list[str]:
    """Return the names, in a training model's `state_dict`, of the encoder's tensors that stay the initial model's."""
    tensors = acoustic.encoder.state_dict(prefix=ENCODER, keep_vars=True)
    return [
        name for name, tensor in tensors.items() if not (tensor.requires_grad or name.startswith(UPSAMPLER))
    ]


def skip_frozen_layers(encoder: OpenEncoder, count: int) -> None:
    """Have the encoder take the output of its first `count` layers, and free their matrices."""
    encoder.skipped_layers = count
    for layer in encoder.pretrained_layers()[:count]:
        for module in layer.modules():
            if isinstance(module, nn.Linear | nn.Conv1d):
                module.weight.data = module.weight.new_empty(0)


def cast_frozen_matrices(encoder: OpenEncoder, dtype: torch.dtype) -> None:
    """Hold the frozen matrices of the layers that run in autocast's type, so that no step casts them."""
    for layer in encoder.pretrained_layers()[encoder.skipped_layers :]:
        for module in layer.modules():
            is_product = isinstance(module, nn.Linear) or getattr(module, "kernel_size", None) == (1,)
            if is_product and not any(weight.requires_grad for weight in module.parameters()):
                module.to(dtype)
