"""From utterances to padded, augmented batches. A batch is a pure function of the seed, the epoch and its position.

A loader's worker reads the stored features or the audio, augments the audio, and makes every random draw. Beside a GPU,
it leaves the features of audio, and their augmentation, to `Batch.on`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.augmentation.conditions import AudioAugmenter
from asrkit.data.augmentation.spec_augment import (
    AugmentConfig,
    FeatureAugmentation,
    draw_augmentation,
    draw_tempo,
    to_device,
)
from asrkit.data.batch_shapes import Shape, padded_frames
from asrkit.data.features import (
    FRAME_SHIFT,
    FeatureConfig,
    batch_features,
    compute_features,
    count_frames,
    pad_for_framing,
)
from asrkit.data.utterances import Utterance

_JITTER = 0.02
"""Lengths are scaled at random by up to this fraction before sorting, so that batches differ between epochs."""


@dataclass(frozen=True)
class BatchConfig:
    max_duration: float | None = bounded(None, 0, above=True)
    """Seconds of audio in one rank's batch, padding included. If unset, it is chosen from target_updates and
    the rank's memory."""
    batch_size: int | None = bounded(None, 1)
    """Utterances in one rank's batch. With max_duration too, both limits hold."""
    fewest_batches: int | None = bounded(None, 1)
    """Make batches smaller if an epoch would have fewer than about this many, as can happen with many ranks."""
    target_updates: int | None = bounded(None, 1)
    """Without max_duration and batch_size: make batches small enough that the run has about this many updates.
    If unset, it is 20,000, and more for epochs of over 300 hours."""
    min_step_duration: float = bounded(100.0, 0)
    """The least seconds of audio in one step, over all ranks, that target_updates may choose."""

    @property
    def most_frames(self) -> float:
        return (self.max_duration or np.inf) / FRAME_SHIFT

    @property
    def most_utterances(self) -> float:
        return self.batch_size or np.inf


@dataclass(frozen=True)
class FeatureLoader:
    """Gets an utterance's features, from storage or from its audio."""

    features: FeatureConfig
    on_the_fly: bool = False
    """Compute features from audio even where they are stored."""
    on_device: bool = False
    """Have `read` return the audio, so that the training device computes its features."""
    augmenter: AudioAugmenter | None = None

    def __call__(self, utterance: Utterance, rng: np.random.Generator | None = None) -> np.ndarray:
        """Return [frames, size]. Random conditions are applied only if there is an `rng`."""
        return self._to_features(self._load(utterance, rng))

    def read(self, utterance: Utterance, rng: np.random.Generator | None = None) -> np.ndarray:
        """Return [frames, size], or [samples] at the features' rate if the device is to compute the features."""
        values = self._load(utterance, rng)
        return (
            values
            if self.on_device and self.features.feature_type != "waveform"
            else self._to_features(values)
        )

    def _to_features(self, values: np.ndarray) -> np.ndarray:
        return (
            values
            if values.ndim == 2
            else compute_features(values, self.features.sampling_rate, self.features)
        )

    def _load(self, utterance: Utterance, rng: np.random.Generator | None) -> np.ndarray:
        """Return the stored features if they will do, and otherwise the samples, augmented."""
        if self.augmenter and (drawn := self.augmenter.draw(utterance.id, rng)):
            samples = self.features.resample(*utterance.load_audio())
            return self.augmenter.apply(samples, self.features.sampling_rate, utterance.id, *drawn)
        if self.on_the_fly or not utterance.storage_type:
            return self.features.resample(*utterance.load_audio())
        values = utterance.load_features()
        if values.shape[1:] != (self.features.size,):
            raise AsrkitError(
                f"{utterance.storage_path}: {utterance.id} has features of size {values.shape[-1]}, but "
                f"features/settings.json says {self.features.size}. Delete features/ and run prepare.sh again."
            )
        return values


class PendingRows(NamedTuple):
    """The rows of a batch whose features the device has yet to compute."""

    is_pending: np.ndarray
    """[utterances]: for each row of the batch, whether it is one of these."""
    waveforms: Tensor
    """[pending, samples], as `batch_features` takes them. As a tensor, it leaves the worker in shared memory."""
    config: FeatureConfig
    lengths: np.ndarray
    """[pending]: the frames that each row will have."""
    augmentation: FeatureAugmentation | None

    def complete(self, ready: Tensor) -> Tensor:
        """Return the whole batch, [utterances, frames, size], given its other rows on the device."""
        device = ready.device
        with torch.autocast(device.type, enabled=False):
            computed = batch_features(self.waveforms.to(device, non_blocking=True), self.config)
            if self.augmentation is not None:
                computed = self.augmentation.apply(computed)
            else:
                is_frame = np.arange(computed.shape[1]) < self.lengths[:, None]
                computed *= to_device(is_frame[:, :, None], device)

        batch = ready.new_zeros(len(self.is_pending), *ready.shape[1:])
        batch.index_copy_(0, to_device(np.flatnonzero(~self.is_pending), device), ready)
        batch[:, : computed.shape[1]].index_copy_(
            0, to_device(np.flatnonzero(self.is_pending), device), computed
        )
        return batch


class Batch(NamedTuple):
    indices: Tensor
    """The utterances' positions in their set."""
    features: Tensor
    """[utterances, frames, bins], padded with zeros. It lacks the rows that are `pending`."""
    lengths: Tensor
    counts: bool
    """False for a dummy batch, which a rank without data runs only to keep in step with the others."""
    pending: PendingRows | None = None
    """The rows that the device is to compute from audio, if the loader leaves any to it."""
    targets: Any = None
    """What `make_targets` returned for these utterances."""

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


def _pad_rows(arrays: Sequence[np.ndarray], shape: Sequence[int]) -> Tensor:
    """Return [len(arrays), *shape], with zeros after each array."""
    padded = np.zeros((len(arrays), *shape), np.float32)
    for row, values in zip(padded, arrays):
        row[: len(values)] = values
    return torch.from_numpy(padded)


def collate(features: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Return `features` padded to a common length, and their true lengths."""
    lengths = [len(values) for values in features]
    return _pad_rows(features, (max(lengths), features[0].shape[1])), torch.tensor(lengths)


class Batches(Sequence[Batch]):
    """One rank's batches of an epoch. Each is loaded and augmented when it is indexed, perhaps in a worker."""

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
        read_ready: Callable[[Utterance, int], np.ndarray] | None = None,
    ) -> None:
        """
        Args:
            groups: for each step, the positions in `drawn` of all ranks' utterances.
            make_targets: takes a batch's indices. Since a worker may call it, it must not use a GPU.
            drawn: the indices of the epoch's utterances, with any repeats. By default it has each index once.
            tempos: one for each position in `drawn`, if the groups were planned with them. Otherwise each batch
                draws one tempo.
            shapes: the fixed shapes to whose frames the batches are padded.
            read_ready: takes the place of the loader and the augmentation. It gets an utterance and the batch's
                position, and returns [frames, size].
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
        self.read_ready = read_ready

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, position: int) -> Batch:  # type: ignore[override]
        group = self.groups[position]
        share = group[self.rank :: self.world_size]
        places = share if len(share) else group[-1:]
        indices = self.drawn[places]
        features, lengths, pending = self._load(places, position)
        targets = self.make_targets(indices.tolist()) if self.make_targets else None
        return Batch(torch.tensor(indices), features, lengths, len(share) > 0, pending, targets)

    def _load(self, places: np.ndarray, position: int) -> tuple[Tensor, Tensor, PendingRows | None]:
        utterances = [self.utterances[index] for index in self.drawn[places].tolist()]
        if self.read_ready:
            return *collate([self.read_ready(each, position) for each in utterances]), None
        # An utterance's draws depend on its place in the epoch alone, whichever rank and batch it is in.
        rngs: list[Any] = [None] * len(places)
        if self.augmentation:
            rngs = [np.random.default_rng([*self.seed, 2, place]) for place in places.tolist()]
        loaded = [self.loader.read(each, rng) for each, rng in zip(utterances, rngs)]
        return self._collate(loaded, self._tempos(places, position), rngs)

    def _tempos(self, places: np.ndarray, position: int) -> np.ndarray | float:
        if not self.augmentation:
            return 1.0
        if self.tempos is not None:
            return self.tempos[places].astype(np.float64)
        return draw_tempo(self.augmentation, np.random.default_rng([*self.seed, 1, position]))

    def _collate(
        self, loaded: Sequence[np.ndarray], tempos: np.ndarray | float, rngs: Sequence[np.random.Generator]
    ) -> tuple[Tensor, Tensor, PendingRows | None]:
        """Return the rows that are features, padded and augmented; all rows' lengths; and the rows that are audio."""
        config = self.loader.features
        augmentation = None if config.feature_type == "waveform" else self.augmentation
        is_audio = np.array([values.ndim == 1 for values in loaded])
        input_lengths = np.array([len(values) for values in loaded])
        input_lengths[is_audio] = [
            count_frames(count, config.sampling_rate) for count in input_lengths[is_audio]
        ]
        lengths = (
            np.rint(input_lengths / tempos).astype(np.int64).clip(min=1) if augmentation else input_lengths
        )
        shape = (padded_frames(self.shapes, int(lengths.max())), config.size)

        def draw_for(rows: list[int]) -> FeatureAugmentation | None:
            if not augmentation or not rows:
                return None
            own_rngs = [rngs[row] for row in rows]
            return draw_augmentation(
                augmentation, input_lengths[rows].tolist(), lengths[rows].tolist(), shape, own_rngs
            )

        rows = np.flatnonzero(~is_audio).tolist()
        ready = [loaded[row] for row in rows]
        drawn = draw_for(rows)
        features = _pad_rows(ready, shape) if drawn is None else drawn.apply(collate(ready)[0])

        pending = None
        if is_audio.any():
            rows = np.flatnonzero(is_audio).tolist()
            waveforms = [pad_for_framing(loaded[row], config) for row in rows]
            padded = _pad_rows(waveforms, [max(map(len, waveforms))])
            pending = PendingRows(is_audio, padded, config, lengths[rows], draw_for(rows))
        return features, torch.from_numpy(lengths), pending
