"""Word times to 10 ms, from tokens whose frames last 80 ms and stray from their sounds by up to three frames.

The words are aligned once more, by an HMM over seven broad classes of sound and an optional pause between words. A
letter gives the class: a vowel is loud in the low bands, an s in the highest, and a stop in none. Each class is one
Gaussian over four bands. That alone would lose its way, so each sound also pays for its distance from its token.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from asrkit.core.kernels import kernel
from asrkit.decoding.alignment.boundaries import BANDS, CUE_SECONDS
from asrkit.decoding.timed.words import Token, Word

_CONSONANTS = ("lrwлрйλρ", "mnмнμν", "szxjсзшжщцчσςζξψ", "fvhфвхφβχθδγ", "bdgбдг", "ptkcqпткπτκ")
"""Approximants, nasals, sibilants, other fricatives, voiced and voiceless stops. Any other letter counts as a vowel."""
_VOWEL, _PAUSE = len(_CONSONANTS), len(_CONSONANTS) + 1
_RESPELLINGS = {
    "^th": "d",
    "th|ph": "f",
    "[sc]h|c(?=[eiy])|t(?=io)": "s",
    "(?<=[iu])gh|(?<=w)h|(?<=n)g$": "",
    "(?<=..[^aeiou])e(?=[sd]?$)": "",
}
"""Where English spelling misleads most."""

# The values were chosen on LibriSpeech's speaker 4088 and on dev-clean, where the Gaussians were Viterbi-trained.
_MEANS = np.array(
    [
        [0.79, 0.72, 0.53, 0.39],
        [0.88, 0.56, 0.47, 0.34],
        [0.31, 0.27, 0.5, 0.89],
        [0.46, 0.36, 0.48, 0.54],
        [0.54, 0.33, 0.36, 0.36],
        [0.35, 0.31, 0.4, 0.43],
        [0.86, 0.82, 0.81, 0.65],
        [0.14, 0.09, 0.16, 0.14],
    ]
)
_DEVIATIONS = np.array(
    [
        [0.16, 0.2, 0.21, 0.19],
        [0.16, 0.15, 0.17, 0.15],
        [0.21, 0.14, 0.18, 0.23],
        [0.27, 0.18, 0.17, 0.2],
        [0.29, 0.2, 0.23, 0.26],
        [0.24, 0.2, 0.25, 0.3],
        [0.11, 0.17, 0.18, 0.19],
        [0.16, 0.09, 0.16, 0.15],
    ]
)
"""[classes, bands], of `_relative_bands`."""
_PRIOR_FRAMES = 10
"""The weight of these Gaussians, when a first pass adapts them to the recording."""
_ACOUSTIC_SCALE = 0.3
_PAUSE_COST = 2.0
_SHORTEST_SOUND, _SHORTEST_PAUSE = 5, 12
"""In frames. In quick speech, a sound may be as short as `_SHORTEST_SHARE` of the mean."""
_SHORTEST_SHARE = 0.65
_LAG = 0.03
"""Seconds by which a token comes after its sound."""
_STRAY = 0.15
"""The standard deviation, in seconds, of a frame's distance from the place of its sound among the tokens."""


def _relative_bands(cues: np.ndarray) -> np.ndarray:
    """Return [frames, 4]: each band from 0, the background, to 1, loud speech."""
    background, loud = np.percentile(cues[:, BANDS], (3, 95), 0)
    return ((cues[:, BANDS] - background) / np.maximum(loud - background, 1)).clip(0)


def _sound_classes(text: str) -> list[int]:
    letters = "".join(filter(str.isalpha, unicodedata.normalize("NFD", text.lower())))
    for spelling, sound in _RESPELLINGS.items():
        letters = re.sub(spelling, sound, letters)
    classes = (next((i for i, group in enumerate(_CONSONANTS) if each in group), _VOWEL) for each in letters)
    return [each for each, _ in itertools.groupby(classes)] or [_VOWEL]


@kernel
def _best_states(costs: np.ndarray, classes: np.ndarray, places: np.ndarray, skips: np.ndarray) -> np.ndarray:
    """Return the state of each frame on the cheapest path through a chain of states, each with a loop.

    `costs` is [frames, classes], and the rest [states]. A state is entered from the one before it, or from the state
    `skips` further back, which leaves out a pause. The first and the last state are pauses that may have no frames.
    """
    came_from = np.zeros((len(costs), len(classes)), np.int8)
    totals = np.full(len(classes), np.inf)
    totals[:2] = 0
    for t in range(len(costs)):
        for state in range(len(classes) - 1, -1, -1):
            if t and state:
                entering = totals[state - 1] + (
                    _PAUSE_COST if classes[state] == _PAUSE != classes[state - 1] else 0
                )
                if entering < totals[state]:
                    totals[state], came_from[t, state] = entering, 1
                if totals[state - skips[state]] < totals[state]:
                    totals[state], came_from[t, state] = totals[state - skips[state]], skips[state]
            distance = 0 if classes[state] == _PAUSE else (t - places[state]) * CUE_SECONDS / _STRAY
            totals[state] += costs[t, classes[state]] + distance**2 / 2
    states = np.empty(len(costs), np.int64)
    state = len(classes) - 1 - int(totals[-2] < totals[-1])
    for t in range(len(costs) - 1, -1, -1):
        states[t] = state
        state -= came_from[t, state]
    return states


def _align_sounds(words: Sequence[Word], bands: np.ndarray) -> np.ndarray | None:
    """Return the index of each frame's word, or -1 in a pause. Return None if the frames are too few."""
    sounds = [_sound_classes(word.text) for word in words]
    mean_frames = sum(word.end - word.start for word in words) / CUE_SECONDS / sum(map(len, sounds))
    shortest = min(max(1, int(_SHORTEST_SHARE * mean_frames)), _SHORTEST_SOUND)
    pause = (_PAUSE, 0.0, 0, -1)
    states = [pause]
    for index, word in enumerate(words):
        if index:
            states += [pause] * _SHORTEST_PAUSE
        own = np.repeat(sounds[index], shortest)
        letters = np.cumsum([0, *(len(token.text) for token in word.tokens)])
        shares = (np.arange(len(own)) + 0.5) / len(own)
        times = np.interp(shares * letters[-1], letters, [*(token.start for token in word.tokens), word.end])
        own_skips = [_SHORTEST_PAUSE + 1 if index else 0] + [0] * len(own)
        states += zip(own, (times - _LAG) / CUE_SECONDS, own_skips, itertools.repeat(index))
    classes, places, skips, owners = map(np.array, zip(*states, pause))
    if np.count_nonzero(owners >= 0) > len(bands):
        return None

    def search(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
        costs = ((bands[:, None] - means) ** 2 / variances + np.log(variances)).sum(2) / 2
        return _best_states(_ACOUSTIC_SCALE * costs, classes, places, skips)

    found = classes[search(_MEANS, _DEVIATIONS**2)]
    is_class = found == np.arange(len(_MEANS))[:, None]
    counts = is_class.sum(1, keepdims=True) + _PRIOR_FRAMES
    means = (is_class @ bands + _PRIOR_FRAMES * _MEANS) / counts
    variances = (is_class @ (bands - means[found]) ** 2 + _PRIOR_FRAMES * _DEVIATIONS**2) / counts
    return owners[search(means, variances)]


def refine_coarse_times(words: Sequence[Word], cues: np.ndarray) -> list[Word]:
    """Return the words with better times. Their tokens have the network's frames, and `cues` are `audio_cues`."""
    aligned = _align_sounds(words, _relative_bands(cues)) if words and len(cues) else None
    if aligned is None:
        return list(words)
    refined = []
    for index, word in enumerate(words):
        start, end = ((np.flatnonzero(aligned == index)[[0, -1]] + [0, 1]) * CUE_SECONDS).tolist()
        edges = [start, *(min(max(token.start - _LAG, start), end) for token in word.tokens[1:]), end]
        tokens = tuple(map(Token, [token.text for token in word.tokens], edges, edges[1:]))
        refined.append(dataclasses.replace(word, start=start, end=end, tokens=tokens))
    return refined
