"""Time-delay layers under residual LSTMs, as in snowfall, with layer norm in place of its batch norm."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.settings import bounded
from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.masking import frame_mask, strided_lengths
from asrkit.models.layers.recurrent import RecurrentLayer
from asrkit.models.layers.time_conv import TimeConv


@dataclass(frozen=True)
class TdnnLstmConfig:
    width: int = bounded(500, 1)
    """Channels of every layer."""
    num_tdnn_layers: int = bounded(3, 1)
    """Time-delay layers; the last one subsamples."""
    num_lstm_layers: int = bounded(5, 1)
    """Forward LSTMs."""
    subsampling: int = bounded(4, 1)
    """Input frames for each output frame. An alignment model needs the subsampling of the model that it guides."""
    dropout: float = bounded(0.2, 0, 0.9)
    """On each LSTM's output."""

    def build(self, num_features: int) -> nn.Module:
        return TdnnLstm(self, num_features)


class _Tdnn(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        # Wide enough that no frame falls between two outputs.
        self.conv = TimeConv(before, width, max(3, stride // 2 * 2 + 1), stride=stride)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.norm(F.relu(self.conv(x, mask)))


class _Lstm(RecurrentLayer):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        outputs, _ = self.lstm(x)
        return x + self.dropout(self.norm(outputs))


class TdnnLstm(nn.Module):
    def __init__(self, config: TdnnLstmConfig, num_features: int) -> None:
        super().__init__()
        self.output_dim = config.width
        self.subsampling = config.subsampling
        self.tdnns = nn.ModuleList()
        for index in range(config.num_tdnn_layers):
            before = num_features if index == 0 else config.width
            stride = config.subsampling if index == config.num_tdnn_layers - 1 else 1
            self.tdnns.append(_Tdnn(before, config.width, stride))
        self.lstms = nn.Sequential(
            *(_Lstm(config.width, config.dropout) for _ in range(config.num_lstm_layers))
        )

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths, for [batch, input frames, bins] and theirs."""
        x = features
        mask = frame_mask(lengths, features)
        for tdnn in self.tdnns:
            x = tdnn(x, mask)
        return self.lstms(x), strided_lengths(lengths, self.subsampling)
