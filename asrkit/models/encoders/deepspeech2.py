"""Deep Speech 2 (Amodei et al. 2016) in its common later form: residual 2-D convolutions and layer norm."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.settings import bounded
from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.image_conv import ImageConv
from asrkit.models.layers.masking import frame_mask, strided_lengths, valid_frames
from asrkit.models.layers.recurrent import RecurrentLayer


@dataclass(frozen=True)
class DeepSpeech2Config:
    conv_channels: int = bounded(32, 1)
    """Channels of the 2-D convolutions."""
    num_conv_blocks: int = bounded(3, 0)
    """Residual blocks of two 3×3 convolutions."""
    rnn_type: Literal["gru", "lstm"] = "gru"
    """The recurrent layers. On a CPU, torch's LSTM is much faster than its GRU."""
    width: int = bounded(512, 1)
    """Units in each direction of a recurrent layer."""
    num_rnn_layers: int = bounded(5, 1)
    """Bidirectional layers."""
    subsampling: int = bounded(2, 1)
    """The first convolution's stride in time."""
    dropout: float = bounded(0.1, 0, 0.9)
    """Before each residual convolution, and after each recurrent layer."""

    def build(self, num_features: int) -> nn.Module:
        return DeepSpeech2(self, num_features)


class _Convolution(nn.Module):
    """Works on [batch, channels, frames, bins], and normalises over the bins."""

    def __init__(self, config: DeepSpeech2Config, bins: int) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(bins), nn.GELU(), Dropout(config.dropout))
        self.conv = ImageConv(config.conv_channels, config.conv_channels, 3, padding=1)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.conv(self.before(x) * mask)


class _Residual(nn.Module):
    def __init__(self, config: DeepSpeech2Config, bins: int) -> None:
        super().__init__()
        self.first = _Convolution(config, bins)
        self.second = _Convolution(config, bins)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return x + self.second(self.first(x, mask), mask)


class _Bidirectional(RecurrentLayer):
    """Two forward layers, one over each utterance reversed within its own length.

    Padding then comes last for both. Packed sequences would do the same, but miss the fused CPU kernels.
    """

    def __init__(self, config: DeepSpeech2Config, before: int) -> None:
        super().__init__()
        kind = nn.GRU if config.rnn_type == "gru" else nn.LSTM
        self.norm = nn.LayerNorm(before)
        self.dropout = Dropout(config.dropout)
        self.onward = kind(before, config.width, batch_first=True)
        self.backward = kind(before, config.width, batch_first=True)

    def forward(self, x: Tensor, reversal: Tensor) -> Tensor:
        """Return [batch, frames, 2 · width]. The indices `reversal`, [batch, frames, 1], reverse each utterance."""
        x = F.gelu(self.norm(x))
        backward, _ = self.backward(x.gather(1, reversal.expand_as(x)))
        backward = backward.gather(1, reversal.expand_as(backward))
        onward, _ = self.onward(x)
        return self.dropout(torch.cat([onward, backward], 2))


class DeepSpeech2(nn.Module):
    def __init__(self, config: DeepSpeech2Config, num_features: int) -> None:
        super().__init__()
        width = config.width
        stride = config.subsampling
        bins = (num_features + 1) // 2
        self.output_dim = width
        self.subsampling = stride
        reach = stride // 2  # frames on either side, so that none falls between two outputs
        self.embed = ImageConv(
            1, config.conv_channels, kernel_size=(2 * reach + 1, 3), stride=(stride, 2), padding=(reach, 1)
        )
        self.blocks = nn.ModuleList(_Residual(config, bins) for _ in range(config.num_conv_blocks))
        self.project = nn.Linear(config.conv_channels * bins, width)
        self.rnns = nn.ModuleList(
            _Bidirectional(config, 2 * width if i else width) for i in range(config.num_rnn_layers)
        )
        self.head = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), Dropout(config.dropout))

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths, for [batch, input frames, bins] and theirs."""
        x = self.embed(features.unsqueeze(1))
        lengths = strided_lengths(lengths, self.subsampling)
        mask = frame_mask(lengths, x[:, 0])[:, None]
        for block in self.blocks:
            x = block(x, mask)
        x = self.project(x.transpose(1, 2).flatten(2))
        valid = valid_frames(lengths, x)
        time = torch.arange(x.shape[1], device=x.device)
        last_frame = valid.sum(1, keepdim=True) - 1
        reversal = torch.where(valid, last_frame - time, time)[:, :, None]
        for rnn in self.rnns:
            x = rnn(x, reversal)
        return self.head(x), lengths
