"""The layer with which a model in training predicts its teacher's outputs, and that loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.data.batches.batching import collate
from asrkit.models.heads.head import ModelOutput
from asrkit.models.layers.masking import valid_frames


class TeacherOutputs(NamedTuple):
    frames: Tensor
    """[batch, the teacher's frames, dims]."""
    lengths: Tensor

    @classmethod
    def of(cls, outputs: Sequence[np.ndarray]) -> TeacherOutputs:
        return cls(*collate(outputs))

    def stretched(self, lengths: Tensor, like: Tensor) -> Tensor:
        """Return [batch, frames of `like`, dims], with each row interpolated to its one of `lengths`.

        That undoes another frame rate, a speed copy and a change of tempo alike.
        """
        device = like.device
        own = self.lengths.to(device, non_blocking=True)[:, None]
        middles = torch.arange(like.shape[1], device=device) + 0.5
        at = middles * own / lengths.to(device, non_blocking=True)[:, None] - 0.5
        at = torch.minimum(at.clamp(min=0), own - 1)
        before = at.long()
        after = torch.minimum(before + 1, own - 1)
        rows = torch.arange(len(own), device=device)[:, None]
        frames = self.frames.to(device, non_blocking=True)
        return frames[rows, before].lerp(frames[rows, after], (at - before)[:, :, None])


class Student(nn.Module):
    def __init__(self, width: int, dims: int, weight: float) -> None:
        super().__init__()
        self.output = nn.Linear(width, dims)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.weight = weight

    def losses(self, output: ModelOutput, lessons: TeacherOutputs) -> Tensor:
        """Return each utterance's mean squared error, summed over its frames, [batch]."""
        predicted = self.output(output.encoded).float()
        errors = (predicted - lessons.stretched(output.lengths, predicted)).square().mean(2)
        return (errors * valid_frames(output.lengths, predicted)).sum(1)
