"""From one output to words with times and confidences."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from asrkit.decoding.alignment.forced import SpeltWord, align_words
from asrkit.decoding.lattice.word_lattice import Lattice, Weights
from asrkit.decoding.scorers.ngram import Rescorer
from asrkit.decoding.search.graph import DecodingGraph
from asrkit.decoding.search.graph_search import Scales, SearchConfig, search_lattice
from asrkit.decoding.timed.words import Word
from asrkit.lang.lexicon.speller import Speller

_FIT_POWER = 0.05
"""The power of a word's acoustic fit beside its posterior. It matters where a small vocabulary leaves a word no
rivals; a higher one ranked the words of LibriSpeech's dev-clean worse."""


def _posteriors(lattice: Lattice, path: np.ndarray, weights: Weights) -> np.ndarray:
    """Return, for each arc of `path`, the share of all paths that have its label nearer to it than to its twins.

    Other paths place the label at other frames, but not beyond those of this path's neighbours.
    """
    shares, frames = lattice.posteriors(lattice.scores(weights)), lattice.frame[lattice.target]
    labels, own = lattice.label[path], frames[path]
    middles = np.where(labels[1:] == labels[:-1], (own[1:] + own[:-1]) / 2, np.nan)
    after, before = (
        np.append(-1, np.fmax(own[:-1], middles)),
        np.append(np.fmin(own[1:], middles + 0.25), np.inf),
    )
    return np.array(
        [
            min(1.0, shares[(lattice.label == label) & (frames > low) & (frames < high)].sum())
            for label, low, high in zip(labels, after, before)
        ]
    )


@dataclass(frozen=True)
class WordFinder:
    graph: DecodingGraph
    speller: Speller
    config: SearchConfig
    scales: Scales
    rescoring: tuple[Rescorer, Weights] | None = None

    def __call__(self, x: np.ndarray, frame_seconds: float) -> tuple[list[Word], bool]:
        """Return the words, and whether the search reached a final state."""
        lattice = search_lattice(self.graph, x, self.config, self.scales)
        weights = Weights(self.scales.lm_scale, self.scales.word_penalty)
        if self.rescoring:
            rescorer, weights = self.rescoring
            lattice = rescorer.rescore(lattice, weights)
        path = lattice.best_arcs(weights)
        groups, posteriors = self.graph.group(lattice.label[path]), _posteriors(lattice, path, weights)
        words = [
            SpeltWord(each.text, [each.pieces] if each.pieces else self.speller(each.text)) for each in groups
        ]
        # A partial path may end within a word, for which there are then too few frames.
        while (
            timed := align_words(x, words, self.speller, frame_seconds, self.scales.blank_penalty)
        ) is None:
            words.pop()
        confident = [
            dataclasses.replace(
                word, confidence=float(posteriors[each.labels].min()) * word.confidence**_FIT_POWER
            )
            for word, each in zip(timed, groups)
        ]
        return confident, lattice.complete
