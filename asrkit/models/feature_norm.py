"""Feature normalisation, the first part of an acoustic model. `--feature-norm` chooses one by name."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.settings import register
from asrkit.models.layers.chunks import Chunks, by_frame, running_sum
from asrkit.models.layers.masking import valid_frames


def _normalize(centred: Tensor, variance: Tensor) -> Tensor:
    """Return `centred` at unit variance. The added constant keeps digital silence from being amplified."""
    return centred * torch.rsqrt(variance + 0.01)


class UtteranceNorm(nn.Module):
    """Gives each utterance zero mean in every bin, which removes the channel's effect, and unit variance overall."""

    def __init__(self, num_features: int) -> None:
        super().__init__()

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        valid = valid_frames(lengths, features)[:, :, None]
        frames = valid.sum(1, keepdim=True).clamp(min=1)
        features = torch.where(valid, features, 0.0)
        mean = features.sum(1, keepdim=True) / frames
        centred = (features - mean) * valid
        variance = centred.square().mean(2, keepdim=True).sum(1, keepdim=True) / frames
        return _normalize(centred, variance)


class GlobalNorm(nn.Module):
    """Uses the training set's mean of each bin, and one variance for all bins. Frames are independent."""

    mean: Tensor
    variance: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(num_features))
        self.register_buffer("variance", torch.ones(()))

    def fit(self, utterances: Iterable[np.ndarray]) -> None:
        """Take the statistics from these features, each [frames, bins]."""
        frames = np.concatenate(list(utterances)).astype(np.float64)
        self.mean.copy_(torch.from_numpy(frames.mean(0)))
        self.variance.fill_(float(frames.var(0).mean()))

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        valid = valid_frames(lengths, features)[:, :, None]
        return torch.where(valid, _normalize(features - self.mean, self.variance), 0.0)

    def in_chunks(self, features: Tensor, lengths: Tensor, chunks: Chunks) -> Tensor:
        return self(features, lengths)


class RunningNorm(GlobalNorm):
    """Removes the mean of the frames so far, so that no output depends on a later frame.

    mean(t) = (n · global mean + Σ of the frames up to t) / (n + t + 1), where the prior counts as n frames.
    """

    def __init__(self, num_features: int) -> None:
        super().__init__(num_features)
        self.prior_frames = 100

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        valid = valid_frames(lengths, features)[:, :, None]
        offsets = torch.where(valid, features - self.mean, 0.0)
        counts = torch.arange(features.shape[1], device=features.device) + 1 + self.prior_frames
        drift = offsets.cumsum(1) / counts[:, None]
        return _normalize(offsets - drift, self.variance) * valid

    def in_chunks(self, features: Tensor, lengths: Tensor, chunks: Chunks) -> Tensor:
        """Use the mean up to the end of each chunk. Old frames decay, so a long stream adapts to a new speaker."""
        valid = valid_frames(lengths, features)[:, :, None]
        offsets = torch.where(valid, features - self.mean, 0.0)
        drift = running_sum(offsets, chunks) / (running_sum(valid, chunks) + self.prior_frames)
        return _normalize(offsets - by_frame(drift, features.shape[1], chunks), self.variance) * valid


FEATURE_NORMS: dict[str, Callable[[int], nn.Module]] = {
    "utterance": UtteranceNorm,
    "global": GlobalNorm,
    "running": RunningNorm,
}


def register_feature_norm(name: str, build: Callable[[int], nn.Module]) -> None:
    """Make a normalisation available as `--feature-norm name`.

    `build(num_features)` returns a module whose `forward(features, lengths)` keeps the shape
    [batch, frames, bins] and zeroes the padding. If it has `fit(utterances)`, a new run calls that method with
    the features of some training utterances. To stream, it needs `in_chunks`, as `RunningNorm` has.
    """
    register(FEATURE_NORMS, name, build, "a feature norm")
