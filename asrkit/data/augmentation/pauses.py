"""Augmentation with pauses: silence or faint noise before, within or in place of an utterance, as in a live stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from asrkit.core.settings import bounded
from asrkit.data.augmentation.simulation import synthesize_noise
from asrkit.data.features import FRAME_SHIFT, FeatureConfig, compute_features
from asrkit.data.utterances import Utterance

_PAUSE_FRAMES = (30, 200)
_WORDLESS_SHARE = 0.2
"""The share of the chosen utterances that are replaced by a pause. The others get a pause inserted."""
_NOISE_LEVELS = (-80.0, -35.0)
"""The range of levels of the noise in a pause, in decibels relative to full scale."""
_DIGITAL_SILENCE_SHARE = 0.1
"""The share of the pauses that are zeros, not noise."""
_GAP_FRAMES = 25
"""The quietest span of this length is taken to lie between two words."""


@dataclass(frozen=True)
class PauseConfig:
    pause_prob: float | None = bounded(None, 0, 1)
    """The probability that a training utterance gets up to 2 s of silence or faint noise, at its start or in its
    quietest gap. A fifth of those become only silence or noise, with no words.
    If unset, it is 0.15 for a streaming model, and otherwise 0."""


def _draw_pause(length: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < _DIGITAL_SILENCE_SHARE:
        return np.zeros(length, np.float32)
    noise = np.resize(synthesize_noise(length, rate, rng), length)
    return noise * np.float32(10 ** (rng.uniform(*_NOISE_LEVELS) / 20) / noise.std())


class _PausedUtterance(Utterance):
    """An utterance with a pause. `frames` includes the pause."""

    speech: Utterance
    pause_frames: int
    config: FeatureConfig
    seed: Sequence[int]

    def _insert_pause(
        self, speech: np.ndarray, levels: np.ndarray, draw: Callable[[np.random.Generator], np.ndarray]
    ) -> np.ndarray:
        """Return `speech`, samples or features, with a pause from `draw`. `levels` is the loudness of each frame."""
        rng = np.random.default_rng(self.seed)
        if self.pause_frames == self.frames:
            return draw(rng)
        place = 0
        if rng.random() < 0.5 and len(levels) > _GAP_FRAMES:
            loudest = np.lib.stride_tricks.sliding_window_view(levels, _GAP_FRAMES).max(1)
            place = (int(loudest.argmin()) + _GAP_FRAMES // 2) * len(speech) // len(levels)
        return np.concatenate([speech[:place], draw(rng), speech[place:]])

    def _pause_samples(self, rate: int, rng: np.random.Generator) -> np.ndarray:
        return _draw_pause(round(self.pause_frames * FRAME_SHIFT * rate), rate, rng)

    def load_audio(self) -> tuple[np.ndarray, int]:
        samples, rate = self.speech.load_audio()
        shift = round(FRAME_SHIFT * rate)
        levels = samples[: len(samples) // shift * shift].reshape(-1, shift).std(1)
        return self._insert_pause(samples, levels, lambda rng: self._pause_samples(rate, rng)), rate

    def load_features(self) -> np.ndarray:
        features = self.speech.load_features()
        rate = self.config.sampling_rate
        levels = features[:, 0] if self.config.feature_type == "mfcc" else features.mean(1)
        return self._insert_pause(
            features, levels, lambda rng: compute_features(self._pause_samples(rate, rng), rate, self.config)
        )


class Pauses(Sequence[Utterance]):
    """One epoch's utterances, some with a pause. Their lengths are known before any is read."""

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
        probability = config.pause_prob or 0.0
        draws = rng.random(len(frames))
        self._is_wordless = draws < _WORDLESS_SHARE * probability
        # No utterance may grow longer than the longest, for which the batch shapes and their memory were planned.
        added = np.minimum(rng.integers(*_PAUSE_FRAMES, len(frames)), frames.max() - frames)
        self._added = np.where(
            (draws < probability) & ~self._is_wordless & (added >= _PAUSE_FRAMES[0]), added, 0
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
        utterance = _PausedUtterance(*(changed._replace(text="", splice=None) if is_wordless else changed))
        utterance.speech = speech
        utterance.pause_frames = utterance.frames if is_wordless else int(self._added[index])
        utterance.config = self._features
        utterance.seed = [*self._seed, 1 + index]
        return utterance
