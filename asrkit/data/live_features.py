"""Features of audio that is still arriving, a chunk at a time. They are those of the whole recording."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from asrkit.data.features import FRAME_SHIFT, FeatureConfig, FeatureFunction, compute_features

_MARGIN_FRAMES = 2
"""Beyond a frame's own 10 ms, its window and the resampler's filter reach no further than this."""


class LiveChunk(NamedTuple):
    features: np.ndarray
    """[frames, size]"""
    amplified: Callable[[float], np.ndarray]
    """Returns the features of the same samples times a gain."""


class LiveFeatures:
    """Each chunk is computed from a fixed stretch of the samples, so how they were handed in changes nothing."""

    def __init__(
        self, config: FeatureConfig, rate: int, chunk_frames: int, compute: FeatureFunction = compute_features
    ) -> None:
        self._compute = compute
        self._config = config
        self._rate = rate
        self._chunk_frames = chunk_frames
        self._shift = round(FRAME_SHIFT * config.sampling_rate)
        self._period = config.sampling_rate // math.gcd(config.sampling_rate, self._shift * rate)
        """Every this many frames, one begins exactly on a sample."""
        self._next_frame = 0
        self._first_frame = 0
        self._held = np.empty(0, np.float32)
        """The samples from `_first_frame` on."""

    def _samples_in(self, frames: int) -> int:
        return -(-frames * self._shift * self._rate // self._config.sampling_rate)

    def _chunk(self, samples: np.ndarray, features: np.ndarray, first: int) -> LiveChunk:
        own = slice(first, first + self._chunk_frames)
        return LiveChunk(
            features[own], lambda gain: self._compute(samples * gain, self._rate, self._config)[own]
        )

    def accept(self, samples: np.ndarray) -> Iterator[LiveChunk]:
        """Yield each chunk that these samples complete."""
        self._held = np.concatenate([self._held, samples])
        while True:
            skipped = self._next_frame - self._first_frame
            needed = self._samples_in(skipped + self._chunk_frames + _MARGIN_FRAMES)
            if len(self._held) < needed:
                return
            stretch = self._held[:needed]
            self._next_frame += self._chunk_frames
            first_frame = max(0, self._next_frame - _MARGIN_FRAMES) // self._period * self._period
            self._held = self._held[self._samples_in(first_frame - self._first_frame) :]
            self._first_frame = first_frame
            yield self._chunk(stretch, self._compute(stretch, self._rate, self._config), skipped)

    def finish(self) -> Iterator[LiveChunk]:
        """Yield the remaining chunks, of which the last may be short."""
        if not len(self._held):
            return
        features = self._compute(self._held, self._rate, self._config)
        for start in range(self._next_frame - self._first_frame, len(features), self._chunk_frames):
            yield self._chunk(self._held, features, start)
