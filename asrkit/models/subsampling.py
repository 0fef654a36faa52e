"""The convolutional front end."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.models.masking import valid_frames


class ConvSubsampling(nn.Module):
    """Two 3×3 convolutions of stride 2. They are padded, so even one frame gives one frame."""

    def __init__(self, num_features: int, width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, width, 3, stride=2, padding=1) for channels in (1, width)
        )
        self.project = nn.Linear(width * ((num_features + 3) // 4), width)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return (lengths + 3) // 4

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = features.unsqueeze(3)  # [batch, frames, bins, channels]
        for conv in self.convs:
            x = torch.where(valid_frames(lengths, x)[:, :, None, None], x, 0.0)
            x = F.relu(conv(x.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
            lengths = (lengths + 1) // 2
        return self.project(x.flatten(2)), lengths
