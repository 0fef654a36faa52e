"""The acoustic model: feature normalisation, an encoder chosen by name, and the output layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from asrkit.core.settings import variant
from asrkit.models.conformer import ConformerConfig
from asrkit.models.convnet import ConvNetConfig
from asrkit.models.masking import valid_frames

ENCODERS: dict[str, type] = {"conformer": ConformerConfig, "convnet": ConvNetConfig}
"""Each entry is a dataclass of settings whose `build(num_features)` returns a scriptable module with:

- `forward(features, lengths) -> (encoded, lengths)`, batch first, which padding does not affect;
- `output_lengths(lengths)`, the same lengths without the work;
- `output_dim`.
"""


@dataclass(frozen=True)
class ModelConfig:
    model_type: str = "conformer"
    """The encoder: conformer or convnet. Add it to --help to see that encoder's settings."""
    encoder: Any = variant("model_type", ENCODERS)


def _normalized(features: Tensor, lengths: Tensor) -> Tensor:
    """Give each utterance zero mean in every bin, which removes the channel, and unit variance overall."""
    valid = valid_frames(lengths, features)[:, :, None]
    frames = valid.sum(1, keepdim=True).clamp(min=1)
    features = torch.where(valid, features, 0.0)
    centred = (features - features.sum(1, keepdim=True) / frames) * valid
    return centred * torch.rsqrt(centred.square().mean(2, keepdim=True).sum(1, keepdim=True) / frames + 0.01)


class AcousticModel(nn.Module):
    """Maps [batch, frames, bins] features and their lengths to float32 log probabilities and theirs."""

    def __init__(self, config: ModelConfig, num_features: int, num_classes: int) -> None:
        super().__init__()
        self.encoder = config.encoder.build(num_features)
        self.output = nn.Linear(self.encoder.output_dim, num_classes)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        encoded, lengths = self.encoder(_normalized(features, lengths), lengths)
        return self.output(encoded).float().log_softmax(2), lengths
