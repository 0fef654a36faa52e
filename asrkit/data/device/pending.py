"""The rows of a batch that the device has yet to compute."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.data.device.distortions import Distortions, distort
from asrkit.data.device.waveforms import WaveformBatch, features_of, send


class PendingRows(NamedTuple):
    is_pending: np.ndarray
    """[utterances]: for each row of the batch, whether it is among these."""
    lengths: np.ndarray
    """[pending]: the frames that each will have."""
    sounds: WaveformBatch
    distortions: Distortions | None

    def complete(self, ready: Tensor) -> Tensor:
        """Return the whole batch, [utterances, frames, bins], given its other rows on the device."""
        device = ready.device
        with torch.autocast(device.type, enabled=False):
            computed = features_of(self.sounds, device)
            if self.distortions is not None:
                computed = distort(computed, self.distortions)
        frames = computed.shape[1]
        within = torch.arange(frames, device=device) < send(self.lengths, device)[:, None]

        batch = ready.new_zeros(len(self.is_pending), *ready.shape[1:])
        batch.index_copy_(0, send(np.flatnonzero(~self.is_pending), device), ready)
        pending_rows = send(np.flatnonzero(self.is_pending), device)
        batch[:, :frames].index_copy_(0, pending_rows, torch.where(within[:, :, None], computed, 0))
        return batch
