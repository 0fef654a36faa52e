"""Hearing a sentence of a grammar, or nothing.

Some sentence fits any sound best. It is accepted if it explains the sound nearly as well as the words that the model
finds without the grammar:

    confidence = exp(min(0, its acoustic score − theirs) / its tokens).
"""

from __future__ import annotations

import math

import numpy as np

from asrkit.decoding.alignment.forced import SpeltWord, align_words
from asrkit.decoding.live import LiveDecoder, Settled
from asrkit.decoding.own_words.finding import as_match
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph import DecodingGraph
from asrkit.decoding.search.graph_search import GraphSearch, SearchConfig
from asrkit.decoding.timed.words import Match, Word, placed_match
from asrkit.lang.grammars.grammar import Grammar
from asrkit.lang.lexicon.speller import Speller
from asrkit.lang.symbols import EPSILON

DEFAULT_MIN_CONFIDENCE = 0.3
_SEARCH = SearchConfig(beam=60.0)
"""A grammar is small, and its sentence may lie far behind a path that cannot end."""


def _searched(pipeline: Pipeline, output: NetworkOutput) -> GraphSearch:
    search = pipeline.new_graph_search()
    search.advance(pipeline.searched_frames(output))
    return search


class SentenceJudge:
    def __init__(
        self, grammar: Grammar, free: Pipeline, speller: Speller, frame_seconds: float, min_confidence: float
    ) -> None:
        self._grammar = grammar
        self._free = free
        self._speller = speller
        self._frame_seconds = frame_seconds
        self._min_confidence = min_confidence
        self._spelt = grammar.spelt(speller, lambda arc: arc.cost)
        graph = DecodingGraph(self._spelt.arcs, speller.tokens, [EPSILON, *self._spelt.words])
        self._bound = Pipeline(graph, _SEARCH, free.scales, joiner=free.joiner)

    def judge(self, output: NetworkOutput) -> Match | None:
        """Return the sentence that one utterance is, if any."""
        search = _searched(self._bound, output)
        result = search.finish()
        if not result.complete:
            return None
        sentence = search.hypothesis()
        loss = _searched(self._free, output).hypothesis().acoustic_score - sentence.acoustic_score
        spelt = [
            SpeltWord(self._spelt.words[label - 1], self._spelt.spellings[label - 1])
            for label in result.labels
        ]
        blank_penalty = self._bound.scales["blank_penalty"]
        words = align_words(output.log_probs, spelt, self._speller, self._frame_seconds, blank_penalty)
        if not words:
            return None
        confidence = math.exp(-max(0.0, loss) / sum(len(word.spellings[0]) for word in spelt))
        if confidence < self._min_confidence:
            return None
        return as_match(words, self._grammar.read(result.words).arcs, confidence)


class LiveSentences:
    """A `Live` that judges each utterance when it has ended, and guesses at nothing before."""

    def __init__(self, decoder: LiveDecoder, judge: SentenceJudge, frame_seconds: float) -> None:
        self._decoder = decoder
        self._judge = judge
        self._frame_seconds = frame_seconds
        self._outputs: list[NetworkOutput] = []
        self._earlier_frames = 0
        self.unsettled: list[Word] = []

    def advance(self, output: NetworkOutput) -> Settled:
        self._outputs.append(output)
        self._decoder.advance(output)
        return self.end_utterance() if self._decoder.is_between_utterances else Settled((), False)

    def end_utterance(self) -> Settled:
        if not self._outputs:
            return Settled((), False)
        log_probs, encoded, _ = zip(*self._outputs)
        whole = NetworkOutput(np.concatenate(log_probs), np.concatenate(encoded))
        offset = self._earlier_frames * self._frame_seconds
        self._earlier_frames += len(whole.log_probs)
        self._outputs = []
        match = self._judge.judge(whole)
        if match is None:
            return Settled((), False)
        match = placed_match(match, offset, math.inf)
        return Settled(match.words, True, (match,))
