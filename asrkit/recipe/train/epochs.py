"""What each epoch of a run holds, and how that is grouped into batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asrkit.data.batches.batching import BatchConfig, plan_batches
from asrkit.data.batches.pauses import Pauses
from asrkit.data.batches.shapes import Shape, choose_shapes, plan_shaped_batches
from asrkit.data.features import FRAME_SHIFT, FeatureConfig
from asrkit.data.utterances import Utterance
from asrkit.recipe.train.examples import Examples
from asrkit.recipe.train.mixing import Mix
from asrkit.recipe.train.speech_config import SpeechConfig


class Epoch(NamedTuple):
    """`Batches` explains the fields."""

    utterances: Sequence[Utterance]
    groups: Sequence[np.ndarray]
    drawn: np.ndarray | None = None
    tempos: np.ndarray | None = None
    shapes: Sequence[Shape] = ()


class Epochs:
    def __init__(
        self,
        config: SpeechConfig,
        train: Examples,
        weights: Sequence[float],
        features: FeatureConfig,
        seed: int,
        world_size: int,
    ) -> None:
        """`weights` are those that the user gave to the sets of `train`."""
        self._config = config
        self._train = train
        self._features = features
        self._seed = seed
        self._world_size = world_size
        self._mix = Mix(weights, config.mix.set_temperature, train.set_numbers, train.frames)
        is_stretched = config.augmentation.augment and features.feature_type != "waveform"
        self._stretch = config.augmentation.time_stretch if is_stretched else 0.0
        self.seconds = float(self._first_frames().sum()) * FRAME_SHIFT
        self.shapes: list[Shape] = []

    def _first_frames(self) -> np.ndarray:
        return self._train.frames[self._mix.draw(self._seed, 1)]

    @property
    def set_weights(self) -> str:
        """The weights as `--set-weights` takes them, or nothing if all are 1."""
        weights = self._mix.weights
        entries = [f"{name}={weight:.3g}" for name, weight in zip(self._train.set_names, weights)]
        return ",".join(entries) if (weights != 1).any() else ""

    def fix_shapes(self, count: int, batching: BatchConfig) -> None:
        frames = np.append(
            self._first_frames(), self._train.frames.max()
        )  # a later epoch may draw the longest
        rows = min(batching.most_utterances, math.ceil(len(frames) / self._world_size))
        self.shapes = choose_shapes(frames, self._stretch, count, batching.most_frames, rows)

    def plan(self, epoch: int, utterances: Sequence[Utterance], batching: BatchConfig) -> Epoch:
        """`utterances` are those of the training set, perhaps spliced."""
        config = self._config
        seed = (self._seed, epoch)
        frames = self._train.frames
        if config.pauses.pause_prob and config.augmentation.augment:
            utterances = paused = Pauses(utterances, frames, config.pauses, self._features, seed)
            frames = paused.frames
        drawn = self._mix.draw(self._seed, epoch)
        rng = np.random.default_rng(seed)
        if not self.shapes:
            return Epoch(utterances, plan_batches(frames[drawn], batching, self._world_size, rng), drawn)
        tempos = 1 + rng.uniform(-self._stretch, self._stretch, len(drawn))
        groups = plan_shaped_batches(np.ceil(frames[drawn] / tempos), self.shapes, self._world_size, rng)
        return Epoch(utterances, groups, drawn, tempos, self.shapes)
