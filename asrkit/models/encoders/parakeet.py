"""Parakeet's FastConformer as the encoder of an acoustic model. It takes the features of the type nemo."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asrkit.models.encoders.fast_conformer import FastConformer, FastConformerConfig, run_blocks
from asrkit.models.encoders.open_encoder import OpenEncoder
from asrkit.models.layers.masking import frame_mask
from asrkit.models.precision import convert_in_memory


class ParakeetEncoder(OpenEncoder):
    def __init__(
        self, architecture: Mapping[str, Any], num_layers: int, dropout: float, mask_share: float
    ) -> None:
        """The weights are left uninitialised, and so take no time or memory. Pretrained ones always replace them."""
        config = FastConformerConfig.of({**architecture, "num_hidden_layers": num_layers, "dropout": dropout})
        super().__init__(config.hidden_size, config.subsampling_factor, mask_share)
        with torch.device("meta"):
            self.encoder = FastConformer(config)
        self.encoder.to_empty(device="cpu")

    def pretrained_layers(self) -> Sequence[nn.Module]:
        return list(self.encoder.layers)

    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Each bin first gets zero mean and unit variance over its utterance."""
        mask = frame_mask(lengths, features)
        frames = mask.sum(1, keepdim=True)
        centred = (features - (features * mask).sum(1, keepdim=True) / frames) * mask
        deviation = (centred.square().sum(1, keepdim=True) / (frames - 1).clamp(min=1)).sqrt()
        return self.encoder.embed(centred / (deviation + 1e-5), lengths)[0]

    def run_layers(self, layers: Sequence[nn.Module], x: Tensor, valid: Tensor) -> Tensor:
        return run_blocks(layers, x, valid)

    def linear_layers(self, layer: nn.Module) -> dict[str, nn.Linear]:
        """The projection of the positions is left out, since its input is a constant."""
        return {name: each for name, each in super().linear_layers(layer).items() if "relative" not in name}

    def quicken(self, device: torch.device) -> torch.dtype:
        super().quicken(device)
        return convert_in_memory(self.encoder, device)
