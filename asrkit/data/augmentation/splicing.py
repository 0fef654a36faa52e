"""Augmentation by splicing: an utterance is cut between words, and its phrases are joined in a random order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_FADE_SECONDS = 0.003
"""Audio fades out and in at a cut, which would otherwise click."""


class Splice(NamedTuple):
    spans: np.ndarray
    """[phrases, 2]: the start and the end of each phrase, in their new order, as fractions of the length."""
    word_order: np.ndarray
    """[words]: where each word of the new utterance stood in the old one."""

    def _phrases(self, values: np.ndarray) -> list[np.ndarray]:
        bounds = np.rint(self.spans * len(values)).astype(np.int64)
        return [values[start:end] for start, end in bounds.tolist()]

    def of_frames(self, frames: np.ndarray) -> np.ndarray:
        """Return [frames, size] in the new order. They may have any frame rate."""
        return np.concatenate(self._phrases(frames))

    def of_samples(self, samples: np.ndarray, rate: int) -> np.ndarray:
        """Return [samples] in the new order."""
        faded = []
        for phrase in self._phrases(samples):
            steps = np.arange(len(phrase), dtype=np.float32) + 0.5
            to_edge = np.minimum(steps, steps[::-1])
            faded.append(phrase * np.minimum(to_edge / np.float32(_FADE_SECONDS * rate), 1))
        return np.concatenate(faded)


def draw_splice(cuts: np.ndarray, phrase_words: float, rng: np.random.Generator) -> Splice:
    """Return a random order of phrases that have `phrase_words` words on average.

    `cuts`, [words − 1], holds the boundaries between the words, as fractions of the utterance's length.
    """
    times = np.concatenate([[0.0], cuts, [1.0]])
    is_cut = rng.random(len(cuts)) < 1 / phrase_words
    first_word = np.concatenate([[0], np.flatnonzero(is_cut) + 1, [len(cuts) + 1]])
    order = rng.permutation(len(first_word) - 1)
    starts = first_word[order]
    ends = first_word[order + 1]
    words = np.concatenate([np.arange(start, end) for start, end in zip(starts, ends)])
    return Splice(np.stack([times[starts], times[ends]], 1), words)
