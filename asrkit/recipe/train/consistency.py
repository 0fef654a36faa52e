"""Consistency regularisation (Yao et al. 2024): two maskings of an utterance should give the same outputs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from asrkit.core.settings import bounded
from asrkit.models.layers.masking import frame_mask

_MASK_FRAMES = 15


@dataclass(frozen=True)
class ConsistencyConfig:
    consistency_weight: float = bounded(0.0, 0)
    """CR-CTC: run each utterance twice with different time masks, and add the KL divergence between the two outputs
    with this weight. The paper uses 0.2. A step takes twice the time and memory, so halve the epochs."""
    consistency_mask_share: float = bounded(0.2, 0, 0.9)
    """CR-CTC masks about this share of each view's frames, in addition to SpecAugment's masks."""


def make_two_views(features: Tensor, lengths: Tensor, mask_share: float) -> tuple[Tensor, Tensor]:
    """Return the batch twice, [2 · batch, frames, bins], with different time masks in each view, and its lengths."""
    features = features.repeat(2, 1, 1)
    lengths = lengths.repeat(2)
    valid = frame_mask(lengths, features)
    mean = features.sum(1, keepdim=True) / valid.sum(1, keepdim=True)
    starts = torch.rand_like(valid) < mask_share / _MASK_FRAMES
    masked = torch.max_pool1d(starts.mT.float(), _MASK_FRAMES, stride=1, padding=_MASK_FRAMES // 2).mT
    return features.lerp(mean, masked * valid), lengths


def kl_between_views(log_probs: Tensor, lengths: Tensor) -> Tensor:
    """Return KL(other view ‖ this view), [2 · batch], summed over the frames. The other view gets no gradient."""
    other = log_probs.detach().roll(len(log_probs) // 2, 0)
    return (other.exp() * (other - log_probs) * frame_mask(lengths, log_probs)).sum((1, 2))
