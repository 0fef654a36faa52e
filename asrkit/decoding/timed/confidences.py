"""From a decoding result to words with times and confidences."""

from __future__ import annotations

import dataclasses

import numpy as np

from asrkit.decoding.alignment.forced import SpeltWord, align_words
from asrkit.decoding.lattice.word_lattice import Lattice, Weights
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult
from asrkit.decoding.timed.words import Word
from asrkit.lang.lexicon.speller import Speller

_FIT_POWER = 0.05
"""The power of a word's acoustic fit beside its posterior. It matters where a small vocabulary leaves a word no
rivals; a higher one ranked the words of LibriSpeech's dev-clean worse."""


def _label_posteriors(
    lattice: Lattice, weights: Weights, labels: np.ndarray, frames: np.ndarray
) -> np.ndarray:
    """Return, for each of a path's labels, the share of all paths that have it in about that place, [labels].

    Other paths put the label at other frames, but not beyond those of this path's neighbours. Two equal
    neighbours divide the frames between them in the middle.
    """
    arc_posteriors = lattice.posteriors(lattice.scores(weights))
    arc_frames = lattice.frame[lattice.target]
    middles = np.where(labels[1:] == labels[:-1], (frames[1:] + frames[:-1]) / 2, np.nan)
    earliest = np.append(-1, np.fmax(frames[:-1], middles))
    latest = np.append(np.fmin(frames[1:], middles + 0.25), np.inf)
    posteriors = []
    for label, after, before in zip(labels, earliest, latest):
        is_same = (lattice.label == label) & (arc_frames > after) & (arc_frames < before)
        posteriors.append(min(1.0, arc_posteriors[is_same].sum()))
    return np.array(posteriors)


def timed_words(
    result: DecodeResult, log_probs: np.ndarray, pipeline: Pipeline, speller: Speller, frame_seconds: float
) -> list[Word]:
    """Return the words that `pipeline` found in `log_probs`, [frames, tokens], with times and confidences.

    Without a lattice, a word's confidence is its acoustic fit alone.
    """
    groups = pipeline.graph.group(result.labels)
    spelt = [SpeltWord(group.text, group.spellings or speller(group.text)) for group in groups]
    blank_penalty = pipeline.scales["blank_penalty"]
    words = align_words(log_probs, spelt, speller, frame_seconds, blank_penalty)
    while words is None:  # a partial path may end within a word, for which there are then too few frames
        spelt.pop()
        words = align_words(log_probs, spelt, speller, frame_seconds, blank_penalty)
    if result.lattice is None:
        return words

    posteriors = _label_posteriors(
        result.lattice, pipeline.lattice_weights, result.labels, result.label_frames
    )
    confident_words = []
    for word, group in zip(words, groups):
        confidence = float(posteriors[group.labels].min()) * word.confidence**_FIT_POWER
        confident_words.append(dataclasses.replace(word, confidence=confidence))
    return confident_words
