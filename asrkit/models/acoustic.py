"""The acoustic model: feature normalisation, an encoder chosen by name, and the output layer."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from asrkit.core.chunk_sizes import FRAME_MS
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded, named, variant
from asrkit.models.encoders.huggingface import HuggingFaceConfig
from asrkit.models.encoders.registry import ENCODERS
from asrkit.models.feature_norm import FEATURE_NORMS
from asrkit.models.layers.chunks import Chunks
from asrkit.models.layers.masking import strided_lengths

MODEL_TYPES: ChainMap[str, type] = ChainMap(ENCODERS, {"huggingface": HuggingFaceConfig})
"""The encoders that can start from nothing, and the one that cannot."""
_MEMORY_FRAMES = 2000.0
"""How long a stream's running means remember."""


@dataclass(frozen=True)
class ModelConfig:
    model_type: str = "conformer"
    """The encoder: conformer, zipformer, transformer, contextnet, convnet, tdnn_lstm, deepspeech2, quartznet, wavenet,
    huggingface (with --init-from) or one from --plugin. Add it to --help to see that encoder's settings."""
    encoder: Any = variant("model_type", MODEL_TYPES)
    feature_norm: str = named("utterance", FEATURE_NORMS)
    """Whose mean and variance the features lose: the utterance's, the training set's (global), or with running
    the mean of the frames so far."""
    streaming: bool = False
    """Train on chunks of random sizes, so that the model can recognise live, at any latency, and whole files too.
    The encoder must be a Conformer, a Zipformer or a convnet."""
    left_context_ms: int = bounded(2560, 0, 60_000)
    """How far before its chunk a streaming model's attention sees."""


@torch.no_grad()
def check_encoder(encoder: Any, num_features: int, name: str) -> None:
    """Refuse an encoder whose output is not what its attributes promise; `register_encoder` has the rules."""
    for attribute in ("output_dim", "subsampling"):
        if not isinstance(getattr(encoder, attribute, None), int):
            raise AsrkitError(f'the encoder "{name}" needs a whole number as its attribute {attribute}.')
    lengths = torch.tensor([4 * encoder.subsampling + 1, 1])
    features = torch.zeros(2, int(lengths[0]), num_features)
    encoder.eval()
    encoded, found = encoder(features, lengths)
    encoder.train()
    promised = output_lengths(encoder, lengths).tolist()
    promised_shape = [2, promised[0], encoder.output_dim]
    if found.tolist() != promised or list(encoded.shape) != promised_shape:
        raise AsrkitError(
            f'the encoder "{name}" maps lengths {lengths.tolist()} to {found.tolist()} with shape '
            f"{list(encoded.shape)}, but its subsampling and output_dim promise {promised} and {promised_shape}."
        )


def output_lengths(encoder: Any, lengths: Tensor) -> Tensor:
    """Return the frames that `encoder` makes of inputs of these `lengths`, without running it."""
    if hasattr(encoder, "output_lengths"):
        return encoder.output_lengths(lengths)
    return strided_lengths(lengths, encoder.subsampling)


class AcousticModel(nn.Module):
    def __init__(self, config: ModelConfig, num_features: int, num_classes: int) -> None:
        super().__init__()
        self.encoder = config.encoder.build(num_features)
        self.output = nn.Linear(self.encoder.output_dim, num_classes)
        self.takes_waveform: bool = getattr(self.encoder, "takes_waveform", False)
        self.feature_norm = None if self.takes_waveform else FEATURE_NORMS[config.feature_norm](num_features)
        self.num_features = num_features
        self.left_frames = config.left_context_ms // FRAME_MS
        if config.streaming:
            self._check_streaming(config)

    def _check_streaming(self, config: ModelConfig) -> None:
        if not getattr(self.encoder, "chunk_multiple", 0):
            raise AsrkitError(
                f'the encoder "{config.model_type}" cannot stream as it is set up. Choose zipformer, convnet, or '
                "conformer with rotary_positions and without is_espnet_structure; or leave out --streaming."
            )
        if not hasattr(self.feature_norm, "in_chunks"):
            raise AsrkitError(
                f"feature_norm {config.feature_norm} needs the whole utterance, and so cannot stream. "
                "Choose running or global."
            )

    def chunk_frames(self, chunk_ms: int) -> int:
        """Return the input frames of the longest chunk that the encoder can take within `chunk_ms`, or its shortest."""
        multiple = self.encoder.chunk_multiple
        return max(1, chunk_ms // FRAME_MS // multiple) * multiple

    def encode_chunks(
        self, features: Tensor, lengths: Tensor, size: int, past: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return what `encode` does, with no frame seeing beyond its chunk of `size` input frames, and the state."""
        norm: Any = self.feature_norm
        chunks = Chunks(size, self.left_frames, _MEMORY_FRAMES, list(past), [])
        encoded, lengths = self.encoder(norm.in_chunks(features, lengths, chunks), lengths, chunks)
        return encoded, lengths, chunks.state

    @torch.no_grad()
    def initial_state(self, batch: int = 1) -> list[Tensor]:
        """Return the state before the first chunk. Its shapes never change, and hold for any size of chunk."""
        size = self.encoder.chunk_multiple
        features = self.output.weight.new_zeros(batch, size, self.num_features)
        _, _, state = self.encode_chunks(features, torch.full([batch], size), size)
        return [torch.zeros_like(part) for part in state]

    def forward_chunk(
        self, features: Tensor, lengths: Tensor, state: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return one chunk's encoding, its lengths and the next state. Only the last chunk may have padding."""
        return self.encode_chunks(features, lengths, int(features.shape[1]), state)

    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths, for [batch, input frames, bins] and theirs."""
        if self.feature_norm is not None:
            features = self.feature_norm(features, lengths)
        return self.encoder(features, lengths)

    def encode_at_latency(self, features: Tensor, lengths: Tensor, chunk_ms: int) -> tuple[Tensor, Tensor]:
        """Return what `encode` does, in chunks of about `chunk_ms`, or with 0 for the whole utterance."""
        if not chunk_ms:
            return self.encode(features, lengths)
        return self.encode_chunks(features, lengths, self.chunk_frames(chunk_ms))[:2]

    def classify(self, encoded: Tensor) -> Tensor:
        """Return log probabilities in float32, [batch, frames, classes]."""
        return self.output(encoded).float().log_softmax(2)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return log probabilities, [batch, frames, classes], and their lengths."""
        encoded, lengths = self.encode(features, lengths)
        return self.classify(encoded), lengths
