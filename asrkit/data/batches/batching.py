"""Batches, as pure functions of the seed, the epoch and the position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.core.settings import bounded
from asrkit.data.batches.augmentation import AugmentConfig, augment, draw_tempo
from asrkit.data.batches.loader import FeatureLoader
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance

_JITTER = 0.02
"""Lengths are sorted after scaling by up to this fraction, so that batch-mates change between epochs."""


@dataclass(frozen=True)
class BatchConfig:
    max_duration: float | None = bounded(None, 0, above=True)
    """Seconds of audio in one rank's batch, padding included. If unset, it follows target_updates and the
    rank's memory."""
    batch_size: int | None = bounded(None, 1)
    """Utterances in one rank's batch. With max_duration too, both limits hold."""
    fewest_batches: int | None = bounded(None, 1)
    """Make batches smaller where an epoch would have fewer than about this many, as with many ranks."""
    target_updates: int | None = bounded(None, 1)
    """Without max_duration and batch_size: make batches small enough for the run to have about this many."""
    min_step_duration: float = bounded(100.0, 0)
    """Seconds in the batches of all ranks together, below which target_updates does not go."""


class Batch(NamedTuple):
    indices: Tensor
    """The utterances' positions in their set."""
    features: Tensor
    """[utterances, frames, bins], padded with zeros."""
    lengths: Tensor
    counts: bool
    """False for a stand-in that only keeps a rank in step with the others."""


def plan_batches(
    frames: np.ndarray, config: BatchConfig, world_size: int, rng: np.random.Generator | None = None
) -> list[np.ndarray]:
    """Group utterances of similar length, a group for each step of all ranks; shuffled if `rng` is given.

    Every utterance is in exactly one group. Rank r takes `group[r::world_size]`, so that ranks get
    equal work and none waits for another.
    """
    keys = frames * (1 + rng.uniform(-_JITTER, _JITTER, len(frames))) if rng else frames
    order = np.argsort(-keys, kind="stable")
    most_frames = (config.max_duration or np.inf) / FRAME_SHIFT
    groups, start, longest = [], 0, 0
    for position, length in enumerate(frames[order].tolist()):
        longest = max(longest, length)
        share = (position - start) // world_size + 1
        if share > 1 and (share * longest > most_frames or share > (config.batch_size or share)):
            groups.append(order[start:position])
            start, longest = position, length
    groups += [order[start:]] if len(order) else []
    return [groups[i] for i in rng.permutation(len(groups))] if rng else groups


def collate(features: Sequence[np.ndarray], multiple: int = 1) -> tuple[Tensor, Tensor]:
    """Pad to a common length, a multiple of `multiple`, and return that with the true lengths."""
    lengths = [len(values) for values in features]
    padded = np.zeros(
        (len(features), -(-max(lengths) // multiple) * multiple, features[0].shape[1]), np.float32
    )
    for row, values in zip(padded, features):
        row[: len(values)] = values
    return torch.from_numpy(padded), torch.tensor(lengths)


class Batches(Sequence[Batch]):
    """One rank's share of planned groups, loaded and augmented when asked for."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        loader: FeatureLoader,
        groups: Sequence[np.ndarray],
        rank: int = 0,
        world_size: int = 1,
        augmentation: AugmentConfig | None = None,
        seed: Sequence[int] = (),
    ) -> None:
        self.loader = loader
        self.utterances, self.groups, self.rank, self.world_size = utterances, groups, rank, world_size
        self.augmentation, self.seed = augmentation if augmentation and augmentation.augment else None, seed

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, position: int) -> Batch:  # type: ignore[override]
        group = self.groups[position]
        share = group[self.rank :: self.world_size]
        indices = share if len(share) else group[-1:]
        if self.augmentation:
            tempo = draw_tempo(self.augmentation, np.random.default_rng([*self.seed, 1, position]))
            rngs = [np.random.default_rng([*self.seed, 2, index]) for index in indices]
            features = [self.loader(self.utterances[index], rng) for index, rng in zip(indices, rngs)]
            if self.loader.features.feature_type != "waveform":
                features = [augment(each, self.augmentation, tempo, rng) for each, rng in zip(features, rngs)]
        else:
            features = [self.loader(self.utterances[index]) for index in indices]
        # Few distinct shapes mean that the math libraries find their compiled kernels cached.
        return Batch(torch.tensor(indices), *collate(features, multiple=8), len(share) > 0)
