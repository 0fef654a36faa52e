"""The acoustic model: feature normalisation, an encoder chosen by name, and the output layer."""

from collections import ChainMap
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import variant
from asrkit.models.encoders import ENCODERS
from asrkit.models.huggingface import HuggingFaceConfig
from asrkit.models.masking import strided_lengths, valid_frames

MODEL_TYPES: ChainMap[str, type] = ChainMap(ENCODERS, {"huggingface": HuggingFaceConfig})
"""The encoders that can start from nothing, and the one that cannot."""


@dataclass(frozen=True)
class ModelConfig:
    model_type: str = "conformer"
    """The encoder: conformer, transformer, contextnet, convnet, tdnn_lstm, deepspeech2, quartznet, wavenet,
    huggingface (with --init-from) or one from --plugin. Add it to --help to see that encoder's settings."""
    encoder: Any = variant("model_type", MODEL_TYPES)


@torch.no_grad()
def check_encoder(encoder: Any, num_features: int, name: str) -> None:
    """Refuse an encoder whose output is not what its attributes promise; `register_encoder` has the rules."""
    for attribute in ("output_dim", "subsampling"):
        if not isinstance(getattr(encoder, attribute, None), int):
            raise AsrkitError(f'the encoder "{name}" needs a whole number as its attribute {attribute}.')
    lengths = torch.tensor([4 * encoder.subsampling + 1, 1])
    encoded, found = encoder.eval()(torch.zeros(2, int(lengths[0]), num_features), lengths)
    expected = strided_lengths(lengths, encoder.subsampling).tolist()
    if found.tolist() != expected or encoded.shape != (2, expected[0], encoder.output_dim):
        raise AsrkitError(
            f'the encoder "{name}" maps lengths {lengths.tolist()} to {found.tolist()} with shape '
            f"{list(encoded.shape)}, "
            f"but its subsampling and output_dim promise {expected} and {[2, expected[0], encoder.output_dim]}."
        )
    encoder.train()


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
        self.takes_waveform: bool = getattr(self.encoder, "takes_waveform", False)

    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.encoder(features if self.takes_waveform else _normalized(features, lengths), lengths)

    def classify(self, encoded: Tensor) -> Tensor:
        return self.output(encoded).float().log_softmax(2)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        encoded, lengths = self.encode(features, lengths)
        return self.classify(encoded), lengths
