"""Quiet before, within and in place of training utterances, as a live microphone gives it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from asrkit.core.settings import bounded
from asrkit.data.augmentation.simulation import synthesize_noise
from asrkit.data.features import FRAME_SHIFT, FeatureConfig, compute_features
from asrkit.data.utterances import Utterance

_ADDED_FRAMES = (30, 200)
_WORDLESS_SHARE = 0.2
"""Of the utterances that are drawn. The others are lengthened."""
_LEVELS = (-80.0, -35.0)
"""Of the noise, in decibels below full scale."""
_SILENT_SHARE = 0.1
"""Of the quiet is digital silence."""
_GAP_FRAMES = 25
"""The quietest stretch of this length is taken to lie between words."""


@dataclass(frozen=True)
class PauseConfig:
    pause_prob: float = bounded(0.0, 0, 1)
    """The share of the training utterances that get up to 2 s of silence or faint noise, before them or in their
    longest pause. A fifth of them are replaced by it, and have no words. A new streaming run has 0.15."""


def _quiet(length: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < _SILENT_SHARE:
        return np.zeros(length, np.float32)
    noise = np.resize(synthesize_noise(length, rate, rng), length)
    return noise * np.float32(10 ** (rng.uniform(*_LEVELS) / 20) / noise.std())


class _WithQuiet(Utterance):
    """`frames` counts the quiet too."""

    speech: Utterance
    quiet_frames: int
    config: FeatureConfig
    seed: Sequence[int]

    def _joined(
        self, speech: np.ndarray, levels: np.ndarray, quiet: Callable[[np.random.Generator], np.ndarray]
    ) -> np.ndarray:
        """Return `speech` with the `quiet` in it. `levels`, [frames], rise with each frame's loudness."""
        rng = np.random.default_rng(self.seed)
        if self.quiet_frames == self.frames:
            return quiet(rng)
        place = 0
        if rng.random() < 0.5 and len(levels) > _GAP_FRAMES:
            loudest = np.lib.stride_tricks.sliding_window_view(levels, _GAP_FRAMES).max(1)
            place = (int(loudest.argmin()) + _GAP_FRAMES // 2) * len(speech) // len(levels)
        return np.concatenate([speech[:place], quiet(rng), speech[place:]])

    def _quiet_samples(self, rate: int, rng: np.random.Generator) -> np.ndarray:
        return _quiet(round(self.quiet_frames * FRAME_SHIFT * rate), rate, rng)

    def load_audio(self) -> tuple[np.ndarray, int]:
        samples, rate = self.speech.load_audio()
        shift = round(FRAME_SHIFT * rate)
        levels = samples[: len(samples) // shift * shift].reshape(-1, shift).std(1)
        return self._joined(samples, levels, lambda rng: self._quiet_samples(rate, rng)), rate

    def load_features(self) -> np.ndarray:
        features = self.speech.load_features()
        rate = self.config.sampling_rate
        levels = features[:, 0] if self.config.feature_type == "mfcc" else features.mean(1)
        return self._joined(
            features, levels, lambda rng: compute_features(self._quiet_samples(rate, rng), rate, self.config)
        )


class Pauses(Sequence[Utterance]):
    """One epoch's utterances, some with quiet. Their lengths are known before any is read."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        frames: np.ndarray,
        config: PauseConfig,
        features: FeatureConfig,
        seed: Sequence[int],
    ) -> None:
        self._utterances = utterances
        self._features = features
        self._seed = [*seed, 5]
        rng = np.random.default_rng(self._seed)
        draws = rng.random(len(frames))
        self._is_wordless = draws < _WORDLESS_SHARE * config.pause_prob
        # None grows longer than the longest, for which the batches' shapes and their memory were planned.
        room = np.minimum(rng.integers(*_ADDED_FRAMES, len(frames)), frames.max() - frames)
        self._added = np.where(
            (draws < config.pause_prob) & ~self._is_wordless & (room >= _ADDED_FRAMES[0]), room, 0
        )
        self.frames = frames + self._added

    def __len__(self) -> int:
        return len(self._utterances)

    def __getitem__(self, index: int) -> Utterance:  # type: ignore[override]
        speech = self._utterances[index]
        is_wordless = self._is_wordless[index]
        if not (is_wordless or self._added[index]):
            return speech
        changed = speech._replace(frames=int(self.frames[index]))
        utterance = _WithQuiet(*(changed._replace(text="", splice=None) if is_wordless else changed))
        utterance.speech = speech
        utterance.quiet_frames = utterance.frames if is_wordless else int(self._added[index])
        utterance.config = self._features
        utterance.seed = [*self._seed, 1 + index]
        return utterance
