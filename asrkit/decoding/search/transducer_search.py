"""The searches of a transducer. In both, a frame emits at most one token."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from asrkit.decoding.result import DecodeResult
from asrkit.decoding.search import beam_search
from asrkit.decoding.search.graph_search import GraphSearch, Scales, SearchConfig, apply_blank_penalty
from asrkit.decoding.search.joiner import Joiner
from asrkit.lang.graphs.decoding_graph import DecodingGraph

_GREEDY_BATCH = 64


class TransducerSearch(GraphSearch):
    """A beam search through a graph. Paths that reach one state with the same last two tokens are merged."""

    def __init__(
        self,
        graph: DecodingGraph,
        config: SearchConfig,
        scales: Scales,
        with_lattice: bool,
        joiner: Joiner,
        internal_lm_scale: float,
    ) -> None:
        super().__init__(graph, config, scales, with_lattice)
        self._joiner = joiner
        self._internal_lm_scale = internal_lm_scale
        self._max_contexts = config.max_contexts

    def advance(self, frames: np.ndarray) -> None:
        """Read the encoder's next output, [frames, width]."""
        joiner = self._joiner
        for frame in joiner.project(frames):
            contexts, rows = beam_search.best_contexts(
                self._frontier, self._cursor.num_active, self._max_contexts
            )
            scores = apply_blank_penalty(
                joiner.scores(frame, contexts, self._internal_lm_scale), self._scales.blank_penalty
            )
            self._run_steps(scores, 1, beam_search.Contexts(rows, joiner.num_classes))


def greedy_search(
    every_encoded: Sequence[np.ndarray],
    graph: DecodingGraph,
    scales: Scales,
    joiner: Joiner,
    internal_lm_scale: float,
) -> list[DecodeResult]:
    """Return each utterance's likeliest token at each frame. `graph` has one state, with an arc for every token.

    Utterances of similar length go through the joiner together.
    """
    label_of = np.zeros(joiner.num_classes, np.int64)
    label_of[graph.arcs.input] = graph.arcs.output
    penalties = np.where(label_of < graph.first_suffix, scales.word_penalty, 0.0)
    penalties[0] = scales.blank_penalty

    results = {}
    longest_first = sorted(range(len(every_encoded)), key=lambda index: -len(every_encoded[index]))
    for start in range(0, len(longest_first), _GREEDY_BATCH):
        indices = longest_first[start : start + _GREEDY_BATCH]
        projected = [joiner.project(every_encoded[index]) for index in indices]
        tokens = np.zeros((len(indices), len(projected[0])), np.int64)
        contexts = np.zeros(len(indices), np.int64)
        for t in range(tokens.shape[1]):
            frames = np.array([each[t] for each in projected if t < len(each)])
            contexts = contexts[: len(frames)]
            best = (joiner.scores(frames, contexts, internal_lm_scale) - penalties).argmax(1)
            tokens[: len(frames), t] = best
            contexts = np.where(best > 0, contexts % joiner.num_classes * joiner.num_classes + best, contexts)
        for index, row in zip(indices, tokens):
            (label_frames,) = np.nonzero(row)
            labels = label_of[row[label_frames]]
            results[index] = DecodeResult(graph.spell(labels), labels, label_frames, complete=True)
    return [results[index] for index in range(len(every_encoded))]
