"""Batches, as pure functions of the seed, the epoch and the position."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.core.settings import bounded
from asrkit.data.batches.augmentation import AugmentConfig, augment, draw_distortion, draw_tempo
from asrkit.data.batches.loader import FeatureLoader
from asrkit.data.batches.shapes import Shape, padded_frames
from asrkit.data.device.distortions import pack_distortions
from asrkit.data.device.pending import PendingRows
from asrkit.data.device.waveforms import Waveform, pack_sounds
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

    @property
    def most_frames(self) -> float:
        return (self.max_duration or np.inf) / FRAME_SHIFT

    @property
    def most_utterances(self) -> float:
        return self.batch_size or np.inf


class Batch(NamedTuple):
    indices: Tensor
    """The utterances' positions in their set."""
    features: Tensor
    """[utterances, frames, bins], padded with zeros. It lacks the rows that are `pending`."""
    lengths: Tensor
    counts: bool
    """False for a stand-in that only keeps a rank in step with the others."""
    pending: PendingRows | None = None
    """The rows that the device is to compute from audio, if the loader leaves any to it."""
    targets: Any = None
    """What `make_targets` gave for these utterances."""

    def features_on(self, device: torch.device) -> Tensor:
        """Return every utterance's features on `device`, [utterances, frames, bins], padded with zeros."""
        ready = self.features.to(device, non_blocking=True)
        return ready if self.pending is None else self.pending.complete(ready)

    def on(self, device: torch.device) -> Batch:
        return self._replace(features=self.features_on(device), pending=None)


def plan_batches(
    frames: np.ndarray, config: BatchConfig, world_size: int, rng: np.random.Generator | None = None
) -> list[np.ndarray]:
    """Return groups of utterances of similar length, one for each step of all ranks; shuffled if `rng` is given.

    Every utterance is in exactly one group. Rank r takes `group[r::world_size]`, so that ranks get
    equal work and none waits for another.
    """
    keys = frames * (1 + rng.uniform(-_JITTER, _JITTER, len(frames))) if rng else frames
    order = np.argsort(-keys, kind="stable")
    lengths = frames[order]
    groups = []
    start = 0
    while start < len(order):
        most_rows = min(config.most_frames / lengths[start] + 1, config.most_utterances, len(order))
        longest = np.maximum.accumulate(lengths[start : start + int(most_rows) * world_size])
        rows = np.arange(len(longest)) // world_size + 1
        size = int(np.count_nonzero((rows == 1) | (rows * longest <= config.most_frames)))
        groups.append(order[start : start + size])
        start += size
    return [groups[i] for i in rng.permutation(len(groups))] if rng else groups


def _rounded_up(frames: int, multiple: int) -> int:
    return -(-frames // multiple) * multiple


def _padded(features: Sequence[np.ndarray], frames: int, bins: int) -> Tensor:
    padded = np.zeros((len(features), frames, bins), np.float32)
    for row, values in zip(padded, features):
        row[: len(values)] = values
    return torch.from_numpy(padded)


def collate(features: Sequence[np.ndarray], multiple: int = 1) -> tuple[Tensor, Tensor]:
    """Return `features` padded to a common length, a multiple of `multiple`, and their true lengths."""
    lengths = [len(values) for values in features]
    padded = _padded(features, _rounded_up(max(lengths), multiple), features[0].shape[1])
    return padded, torch.tensor(lengths)


class Batches(Sequence[Batch]):
    """One rank's share of planned groups, loaded and augmented when asked for, perhaps in a worker."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        loader: FeatureLoader,
        groups: Sequence[np.ndarray],
        rank: int = 0,
        world_size: int = 1,
        augmentation: AugmentConfig | None = None,
        seed: Sequence[int] = (),
        make_targets: Callable[[list[int]], Any] | None = None,
        *,
        drawn: np.ndarray | None = None,
        tempos: np.ndarray | None = None,
        shapes: Sequence[Shape] = (),
    ) -> None:
        """
        Args:
            groups: places in `drawn`.
            make_targets: takes a batch's indices. Since a worker may call it, it must not use a GPU.
            drawn: the indices of the epoch's utterances. By default it has each once.
            tempos: one for each place, if the groups were planned with them. Otherwise each batch draws one.
            shapes: those to whose frames the batches are padded.
        """
        self.utterances = utterances
        self.loader = loader
        self.groups = groups
        self.rank = rank
        self.world_size = world_size
        self.augmentation = augmentation if augmentation and augmentation.augment else None
        self.seed = seed
        self.make_targets = make_targets
        self.drawn = np.arange(len(utterances)) if drawn is None else drawn
        self.tempos = tempos
        self.shapes = shapes

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, position: int) -> Batch:  # type: ignore[override]
        group = self.groups[position]
        share = group[self.rank :: self.world_size]
        places = share if len(share) else group[-1:]
        indices = self.drawn[places]
        ready, pending = self._read(places, position)

        lengths = np.empty(len(indices), np.int64)
        is_pending = np.zeros(len(indices), bool) if pending is None else pending.is_pending
        lengths[~is_pending] = [len(values) for values in ready]
        if pending is not None:
            lengths[is_pending] = pending.lengths
        frames = padded_frames(self.shapes, int(lengths.max()))
        features = _padded(ready, frames, self.loader.features.size)
        targets = self.make_targets(indices.tolist()) if self.make_targets else None
        return Batch(
            torch.tensor(indices), features, torch.from_numpy(lengths), len(share) > 0, pending, targets
        )

    def _read(self, places: np.ndarray, position: int) -> tuple[list[np.ndarray], PendingRows | None]:
        """Return the features that the host makes, augmented, and the rows that are left to the device."""
        config = self.loader.features
        augmentation = self.augmentation
        tempo = 1.0
        if augmentation:
            tempo = draw_tempo(augmentation, np.random.default_rng([*self.seed, 1, position]))

        ready = []
        sounds = []
        distortions = []
        is_pending = []
        for place in places.tolist():
            if self.tempos is not None:
                tempo = float(self.tempos[place])
            rng = np.random.default_rng([*self.seed, 2, place]) if augmentation else None
            found = self.loader.read(self.utterances[int(self.drawn[place])], rng)
            is_pending.append(isinstance(found, Waveform))
            if isinstance(found, Waveform):
                sounds.append(found)
                if augmentation and rng:
                    distortions.append(
                        draw_distortion(found.frames(config), config.size, augmentation, tempo, rng)
                    )
            elif augmentation and rng and config.feature_type != "waveform":
                ready.append(augment(found, augmentation, tempo, rng))
            else:
                ready.append(found)
        if not sounds:
            return ready, None

        packed = pack_sounds(sounds, config)
        if not distortions:
            return ready, PendingRows(np.array(is_pending), packed.frames, packed, None)
        lengths = np.array([distortion.frames for distortion in distortions])
        packed_distortions = pack_distortions(distortions, packed.frames, config.size)
        return ready, PendingRows(np.array(is_pending), lengths, packed, packed_distortions)
