"""The settings of any Hugging Face encoder, and the wav2vec2 family. Parakeet and Whisper have their own files."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.models.encoders.fast_conformer import FastConformerConfig
from asrkit.models.encoders.open_encoder import OpenEncoder
from asrkit.models.encoders.whisper import WhisperEncoder
from asrkit.models.layers.masking import strided_lengths, valid_frames

FAMILY = ("wav2vec2", "hubert", "wavlm", "data2vec-audio", "unispeech", "unispeech-sat")
_REASON = "To use a Hugging Face encoder"
_DROPOUTS = ("hidden_dropout", "activation_dropout", "feat_proj_dropout")


def import_transformers(reason: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise AsrkitError(
            f"{reason}, install asrkit's extra huggingface, or: pip install transformers"
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@dataclass(frozen=True)
class HuggingFaceConfig:
    num_encoder_layers: int | None = bounded(None, 1)
    """Keep only this many of the model's layers, the first ones."""
    dropout: float = bounded(0.1, 0, 0.9)
    """Inside each layer."""
    mask_share: float = bounded(0.05, 0, 0.8)
    """The share of frames that are masked in training: of the waveform's embedding, or of the kept output of the
    frozen layers."""
    upsampling: int | None = bounded(None, 1, 8)
    """Multiply the encoder's frame rate by 1, 2, 4 or 8. If unset, by the least that the transcripts need."""
    upsampler_layers: int = bounded(4, 1)
    """The convolutional blocks that run at a raised frame rate."""
    upsampler_width: int = bounded(256, 1)
    """Their width."""
    architecture: str | None = None
    """The model's config.json. --init-from fills it in, so that a checkpoint needs no download."""

    @property
    def description(self) -> dict[str, Any]:
        """The contents of `architecture`."""
        if not self.architecture:
            raise AsrkitError(
                "model_type huggingface needs --init-from, such as facebook/wav2vec2-base-960h."
            )
        return json.loads(self.architecture)

    @property
    def num_layers(self) -> int:
        """The number of layers that are kept."""
        architecture = self.description
        key = "encoder_layers" if architecture["model_type"] == "whisper" else "num_hidden_layers"
        all_layers = architecture.get(key, FastConformerConfig.num_hidden_layers)  # Parakeet may omit it
        return min(all_layers, self.num_encoder_layers or all_layers)

    def build(self, num_features: int) -> OpenEncoder:
        architecture = self.description
        encoder: OpenEncoder
        if architecture["model_type"] == "parakeet_encoder":
            from asrkit.models.encoders.parakeet import ParakeetEncoder  # it loads compiled kernels

            encoder = ParakeetEncoder(architecture, self.num_layers, self.dropout, self.mask_share)
        elif architecture["model_type"] == "whisper":
            import_transformers("To use Whisper's encoder")
            encoder = WhisperEncoder(architecture, self.num_layers, self.dropout, self.mask_share)
        else:
            encoder = HuggingFaceEncoder(self, architecture, num_features)
        factor = self.upsampling or 1
        if encoder.stride % factor:
            raise AsrkitError(
                f"upsampling must divide the encoder's subsampling, {encoder.stride}, and {factor} does not."
            )
        if factor > 1:
            encoder.add_upsampler(factor, self.upsampler_width, self.upsampler_layers, self.dropout)
        return encoder


def library_config(config: HuggingFaceConfig, architecture: Mapping[str, Any]) -> Any:
    """Return transformers' configuration of the encoder as asrkit runs it."""
    hf = import_transformers(_REASON)
    if architecture["model_type"] not in FAMILY:
        raise AsrkitError(
            f"a {architecture['model_type']} model cannot be an encoder. Give one of whisper, {', '.join(FAMILY)}."
        )
    kind = hf.CONFIG_MAPPING[architecture["model_type"]]
    # Only the architecture's own settings: others can name code to download.
    own = kind().to_dict().keys() - hf.PretrainedConfig().to_dict().keys()
    settings = {key: value for key, value in architecture.items() if key in own and key[0] != "_"}
    settings |= dict.fromkeys(_DROPOUTS, config.dropout)
    # The library's masks and dropped layers draw from a generator that a resumed run could not restore.
    settings |= {"layerdrop": 0.0, "mask_time_prob": 0.0, "mask_feature_prob": 0.0, "attention_dropout": 0.0}
    settings["add_adapter"] = False
    settings["num_hidden_layers"] = config.num_layers
    return kind(**settings)


def normalize_samples(samples: Tensor) -> Tensor:
    """Return one utterance with zero mean and unit variance, as wav2vec2's feature extractor does."""
    centred = samples - samples.mean()
    return centred * torch.rsqrt((centred * centred).mean() + 1e-7)


def ignores_level(architecture: Mapping[str, Any]) -> bool:
    """Return whether a model gives the same for normalised samples, since it or its first layer normalises them."""
    return bool(architecture.get("do_normalize")) or architecture.get("feat_extract_norm") == "group"


def _first(outputs: Any) -> Tensor:
    """Return the hidden states. Some of the library's modules return more beside them."""
    return outputs[0] if isinstance(outputs, tuple) else outputs


class HuggingFaceEncoder(OpenEncoder):
    """It takes the waveform, cut into frames of 10 ms. The convolutions, `feature_extractor`, are never trained."""

    takes_waveform = True

    def __init__(
        self, config: HuggingFaceConfig, architecture: Mapping[str, Any], frame_samples: int
    ) -> None:
        hf = import_transformers(_REASON)
        model = hf.AutoModel.from_config(library_config(config, architecture), trust_remote_code=False)
        kernels = model.config.conv_kernel
        strides = model.config.conv_stride
        super().__init__(model.config.hidden_size, math.prod(strides) // frame_samples, config.mask_share)
        self.feature_extractor = model.feature_extractor.requires_grad_(False)
        self.feature_projection = model.feature_projection
        self.encoder = model.encoder
        window = 1 + sum((kernel - 1) * math.prod(strides[:i]) for i, kernel in enumerate(kernels))
        self._overlap = window - math.prod(strides)
        """Samples that a frame's window reaches beyond its hop."""
        self._kind = architecture["model_type"]
        self._norm_last = (
            getattr(model.config, "do_stable_layer_norm", False) and self._kind != "data2vec-audio"
        )
        self._normalize = architecture["do_normalize"]

    @torch.no_grad()
    def _convolved(self, frames: Tensor) -> Tensor:
        """Return [frames / stride, channels] for one utterance's [frames, samples a frame].

        Utterances are run one at a time, because the first norm is over time and would see the padding.
        """
        samples = frames.flatten()
        if self._normalize:
            samples = normalize_samples(samples)
        missing = -frames.shape[0] % self.stride * frames.shape[1] + self._overlap
        padded = F.pad(samples, [0, missing])
        self.feature_extractor.eval()
        return self.feature_extractor(padded[None])[0].t()

    def _positions(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return the convolutional position embedding. data2vec's has five layers, and none may see the padding."""
        if self._kind != "data2vec-audio":
            return self.encoder.pos_conv_embed(x)
        for layer in self.encoder.pos_conv_embed.layers:
            x = layer(x.transpose(1, 2)).transpose(1, 2) * mask
        return x

    def pretrained_layers(self) -> Sequence[nn.Module]:
        return list(self.encoder.layers)

    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        if torch.jit.is_tracing():  # a graph has no loop, so it takes one utterance
            convolved = self._convolved(features[0, : lengths[0]])[None]
        else:
            rows = [self._convolved(row[:length]) for row, length in zip(features, lengths.tolist())]
            convolved = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        x = self.mask_spans(_first(self.feature_projection(convolved)))
        mask = valid_frames(strided_lengths(lengths, self.stride), x)[:, :, None]
        x = x * mask
        x = x + self._positions(x, mask)
        return self.encoder.dropout(x if self._norm_last else self.encoder.layer_norm(x))

    def run_layers(self, layers: Sequence[nn.Module], x: Tensor, valid: Tensor) -> Tensor:
        """The library's own `forward` reads the mask on the host, which stalls a GPU."""
        batch, frames = valid.shape
        if self._kind == "wavlm":  # all of its layers use the first one's position bias
            positions = self.encoder.layers[0].attention.compute_bias(frames, frames).repeat(batch, 1, 1)
            arguments = {"attention_mask": valid, "position_bias": positions}
        else:
            bias = torch.where(valid, 0.0, -torch.inf)[:, None, None]
            arguments = {"attention_mask": bias.expand(-1, 1, frames, -1)}
        for layer in layers:
            x = _first(layer(x, **arguments))
        return x

    def final_norm(self) -> nn.Module:
        return self.encoder.layer_norm if self._norm_last else super().final_norm()

    def linear_layers(self, layer: nn.Module) -> dict[str, nn.Linear]:
        """WavLM's attention reads the weights of its projections, and never calls them."""
        found = super().linear_layers(layer).items()
        return {name: each for name, each in found if self._kind != "wavlm" or "attention" not in name}
