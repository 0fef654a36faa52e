"""Hugging Face's wav2vec2-family models, or Whisper, as an encoder. It takes the waveform, cut into frames of 10 ms."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.models.encoders.whisper import WhisperEncoder, mel_filters
from asrkit.models.layers.masking import hidden_spans, strided_lengths, valid_frames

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
    """The share of frames that are masked before the layers in training, in place of SpecAugment."""
    architecture: str | None = None
    """The model's config.json. --init-from fills it in, so that a checkpoint needs no download."""

    def build(self, num_features: int) -> nn.Module:
        if not self.architecture:
            raise AsrkitError(
                "model_type huggingface needs --init-from, such as facebook/wav2vec2-base-960h."
            )
        architecture = json.loads(self.architecture)
        if architecture["model_type"] == "whisper":
            return _whisper_encoder(self, architecture)
        return HuggingFaceEncoder(self, architecture, num_features)


def _whisper_encoder(config: HuggingFaceConfig, architecture: Mapping[str, Any]) -> WhisperEncoder:
    import_transformers("To use Whisper's encoder")
    filters = mel_filters(architecture["num_mel_bins"])
    all_layers = architecture["encoder_layers"]
    num_layers = min(all_layers, config.num_encoder_layers or all_layers)
    return WhisperEncoder(
        architecture, torch.from_numpy(filters).float(), num_layers, config.dropout, config.mask_share
    )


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
    if config.num_encoder_layers:
        settings["num_hidden_layers"] = min(settings["num_hidden_layers"], config.num_encoder_layers)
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


class HuggingFaceEncoder(nn.Module):
    """The modules are named as in the library. The convolutions, `feature_extractor`, are never trained."""

    takes_waveform = True

    def __init__(
        self, config: HuggingFaceConfig, architecture: Mapping[str, Any], frame_samples: int
    ) -> None:
        super().__init__()
        hf = import_transformers(_REASON)
        model = hf.AutoModel.from_config(library_config(config, architecture), trust_remote_code=False)
        self.feature_extractor = model.feature_extractor.requires_grad_(False)
        self.feature_projection = model.feature_projection
        self.encoder = model.encoder
        kernels = model.config.conv_kernel
        strides = model.config.conv_stride
        self.output_dim = model.config.hidden_size
        self.subsampling = math.prod(strides) // frame_samples
        window = 1 + sum((kernel - 1) * math.prod(strides[:i]) for i, kernel in enumerate(kernels))
        self._overlap = window - math.prod(strides)
        """Samples that a frame's window reaches beyond its hop."""
        self._kind = architecture["model_type"]
        self._norm_last = (
            getattr(model.config, "do_stable_layer_norm", False) and self._kind != "data2vec-audio"
        )
        self._normalize = architecture["do_normalize"]
        self._mask_share = config.mask_share

    @torch.no_grad()
    def _convolved(self, frames: Tensor) -> Tensor:
        """Return [frames / subsampling, channels] for one utterance's [frames, samples a frame].

        Utterances are run one at a time, because the first norm is over time and would see the padding.
        """
        samples = frames.flatten()
        if self._normalize:
            samples = normalize_samples(samples)
        missing = -frames.shape[0] % self.subsampling * frames.shape[1] + self._overlap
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

    def _encode(self, x: Tensor, valid: Tensor) -> Tensor:
        """Run the library's encoder module by module. Its `forward` reads the mask on the host, which stalls a GPU."""
        encoder = self.encoder
        if self._kind == "wavlm":  # its layers pass on a position bias, so its own forward must run
            return encoder(x.clone(), attention_mask=valid)[0]
        mask = valid[:, :, None]
        x = x * mask
        x = x + self._positions(x, mask)
        x = encoder.dropout(x if self._norm_last else encoder.layer_norm(x))
        bias = torch.where(valid, 0.0, -torch.inf)[:, None, None].expand(-1, 1, x.shape[1], -1)
        for layer in encoder.layers:
            x = _first(layer(x, attention_mask=bias))
        return encoder.layer_norm(x) if self._norm_last else x

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths, for [batch, input frames, samples a frame] and theirs."""
        if torch.jit.is_tracing():  # a graph has no loop, so it takes one utterance
            convolved = self._convolved(features[0, : lengths[0]])[None]
        else:
            rows = [self._convolved(row[:length]) for row, length in zip(features, lengths.tolist())]
            convolved = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        x = _first(self.feature_projection(convolved))
        lengths = strided_lengths(lengths, self.subsampling)
        if self.training and self._mask_share:
            x = x * (1 - hidden_spans(x, self._mask_share))
        return self._encode(x, valid_frames(lengths, x)), lengths
