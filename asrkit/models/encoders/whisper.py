"""Whisper's encoder (Radford et al. 2022), for utterances of any length.

Whisper pads all audio to 30 s, which would make short utterances several times as costly. Here attention is masked
instead. The modules are named as in Hugging Face's model, so that its weights load.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.models.encoders.open_encoder import OpenEncoder
from asrkit.models.layers.attention import by_head
from asrkit.models.layers.masking import valid_frames

SAMPLING_RATE = 16000
_WINDOW_SAMPLES = 400
_HOP = 160
_FREQUENCIES = _WINDOW_SAMPLES // 2 + 1
_DYNAMIC_RANGE = 8.0
"""In powers of ten, below an utterance's loudest bin."""


def mel_filters(bins: int) -> np.ndarray:
    """Return [frequencies, bins]. It needs transformers."""
    from transformers.audio_utils import mel_filter_bank

    return mel_filter_bank(_FREQUENCIES, bins, 0, SAMPLING_RATE / 2, SAMPLING_RATE, "slaney", "slaney")


def _positions(frames: int, like: Tensor) -> Tensor:
    """Return [frames, width]: sines, then cosines. They equal Whisper's table, and extend it to any length."""
    half = like.shape[2] // 2
    frequencies = torch.exp(torch.arange(half, device=like.device) * (-math.log(10000) / (half - 1)))
    angles = torch.arange(frames, device=like.device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1).to(like.dtype)


class _SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        attended = F.scaled_dot_product_attention(
            by_head(self.q_proj(x), self.heads),
            by_head(self.k_proj(x), self.heads),
            by_head(self.v_proj(x), self.heads),
            attn_mask=valid[:, None, None, :],
        )
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, feedforward_dim: int, dropout: float) -> None:
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = _SelfAttention(width, heads)
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, feedforward_dim)
        self.fc2 = nn.Linear(feedforward_dim, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        x = x + self.dropout(self.self_attn(self.self_attn_layer_norm(x), valid))
        return x + self.dropout(self.fc2(F.gelu(self.fc1(self.final_layer_norm(x)))))


class WhisperEncoder(OpenEncoder):
    """It takes the waveform, cut into frames of 10 ms."""

    takes_waveform = True
    filters: Tensor
    window: Tensor

    def __init__(
        self, architecture: Mapping[str, Any], num_layers: int, dropout: float, mask_share: float
    ) -> None:
        width = architecture["d_model"]
        super().__init__(width, 2, mask_share)
        heads = architecture["encoder_attention_heads"]
        filters = torch.from_numpy(mel_filters(architecture["num_mel_bins"])).float()
        self.register_buffer("filters", filters, persistent=False)
        self.register_buffer("window", torch.hann_window(_WINDOW_SAMPLES), persistent=False)
        self.conv1 = nn.Conv1d(filters.shape[1], width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.layers = nn.ModuleList(
            _Layer(width, heads, architecture["encoder_ffn_dim"], dropout) for _ in range(num_layers)
        )
        self.layer_norm = nn.LayerNorm(width)

    @torch.no_grad()
    def _log_mel(self, frames: Tensor, valid: Tensor) -> Tensor:
        """Return Whisper's features, [batch, frames, bins], for [batch, frames, samples a frame]."""
        with torch.autocast(frames.device.type, enabled=False):
            window = self.window
            samples = (frames * valid[:, :, None]).flatten(1)
            # Whisper pads the end of the audio with zeros, and its start by reflection.
            half = _WINDOW_SAMPLES // 2
            samples = F.pad(F.pad(samples, [0, half]), [half, 0], "reflect")
            if torch.jit.is_tracing():
                power = self._traced_mel(samples, window)
            else:
                spectrum = torch.stft(
                    samples, _WINDOW_SAMPLES, _HOP, window=window, center=False, return_complex=True
                )
                power = spectrum[:, :, :-1].abs().square().transpose(1, 2) @ self.filters
            log_mel = (power * valid[:, :, None]).clamp(min=1e-10).log10()
            floor = log_mel.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE
            return (torch.maximum(log_mel, floor) + 4) / 4

    def _traced_mel(self, samples: Tensor, window: Tensor) -> Tensor:
        """Compute the mel energies as convolutions: ONNX has no complex numbers, and products would be quantised."""
        angles = np.outer(range(_FREQUENCIES), range(_WINDOW_SAMPLES)) * (2 * math.pi / _WINDOW_SAMPLES)
        kernels = torch.from_numpy(np.vstack([np.cos(angles), np.sin(angles)])).float() * window
        parts = F.conv1d(samples[:, None], kernels[:, None], stride=_HOP)[:, :, :-1]
        return F.conv1d(parts * parts, self.filters.t().repeat(1, 2)[:, :, None]).transpose(1, 2)

    def pretrained_layers(self) -> Sequence[nn.Module]:
        return list(self.layers)

    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        valid = valid_frames(lengths, features)
        x = self._log_mel(features, valid).transpose(1, 2)
        x = F.gelu(self.conv1(x * valid[:, None]))
        x = self.mask_spans(F.gelu(self.conv2(x * valid[:, None])).transpose(1, 2))
        return x + _positions(x.shape[1], x)

    def run_layers(self, layers: Sequence[nn.Module], x: Tensor, valid: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, valid)
        return x

    def final_norm(self) -> nn.Module:
        return self.layer_norm
