"""Contextual biasing and keyword spotting with the user's phrases.

The search is biased by a context graph (see lang/graphs/grammar_graphs.py). The phrases are then found among the
recognised words, and written as the user wrote them.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asrkit.decoding.live import LiveDecoder, Settled
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.timed.words import Match, Word
from asrkit.lang.grammars.grammar import Arc, Grammar
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.grammar_graphs import build_context_graph
from asrkit.lang.graphs.letters import PieceTokenizer, fold_grammar
from asrkit.lang.graphs.lm_graphs import build_token_loop
from asrkit.lang.lexicon.tokenizer import Tokenizer

DEFAULT_PHRASE_SCALE = 0.6

_LONGEST_PAUSE = 1.0
"""The longest pause between two words of a phrase, in seconds. A pause this long also ends a stream's utterance."""
_LONGEST_MATCH = 200
"""In words. It keeps the time linear in the length of speech without a pause."""


def with_phrases(pipeline: Pipeline, grammar: Grammar, tokenizer: Tokenizer) -> Pipeline:
    """Return the pipeline with a context graph for the grammar's sentences. Its scales must not change afterwards."""
    scales = pipeline.scales
    bonus = scales.get("phrase_scale", DEFAULT_PHRASE_SCALE)

    def bias(graph: DecodingGraph, grammar: Grammar, tokenizer: Tokenizer) -> DecodingGraph:
        phrases = build_context_graph(graph, grammar, tokenizer, scales["lm_scale"], bonus)
        return dataclasses.replace(graph, context_graph=phrases)

    graph = pipeline.graph
    if isinstance(tokenizer, PieceTokenizer):
        letters = graph.letters or build_token_loop(tokenizer.letters.tokens)
        graph = dataclasses.replace(graph, letters=bias(letters, fold_grammar(grammar), tokenizer.letters))
    else:
        graph = bias(graph, grammar, tokenizer)
    return dataclasses.replace(
        pipeline,
        graph=graph,
        config=SearchConfig() if pipeline.is_greedy else pipeline.config,
        prefix_beam=0,
    )


def as_match(words: Sequence[Word], arcs: Sequence[Arc], confidence: float) -> Match:
    """Return the match of `words`, which a grammar's `arcs` accept. The words get the forms that the user wrote."""
    written: list[Word] = []
    for word, arc in zip(words, arcs, strict=True):
        if arc.word.written:
            written.append(dataclasses.replace(word, text=arc.word.written))
        else:
            before = written.pop()
            lowest = min(before.confidence, word.confidence)
            written.append(Word(before.text, before.start, word.end, lowest, before.tokens + word.tokens))
    return Match(tuple(written), confidence, arcs[0].rule, tuple(tag for arc in arcs for tag in arc.tags))


class Spotted(NamedTuple):
    """The longest match at the start of some words, or else their first word."""

    match: Match | None
    words: Sequence[Word]
    """What stands for it in running text."""
    length: int
    """The number of recognised words that it covers."""
    is_open: bool = False
    """Whether more words could make a longer match."""


@dataclass(frozen=True)
class PhraseSpotter:
    """Finds a grammar's sentences among recognised words, taking the longest match from left to right."""

    grammar: Grammar
    spots: bool
    """Whether to output only the matches, and drop all other words."""
    min_confidence: float = 0.0

    def read(self, words: Sequence[Word]) -> Spotted:
        """Return what `words`, which are not empty and have no long pause, begin with."""
        arcs, is_open = self.grammar.read([word.text for word in words])
        if not arcs:
            return Spotted(None, words[:1], 1, is_open)
        own = words[: len(arcs)]
        match = as_match(own, arcs, min(word.confidence for word in own))
        return Spotted(match, match.words, len(arcs), is_open)

    def find(self, words: Sequence[Word], more_follow: bool = False) -> tuple[Settled, int]:
        """Return the result, and how many of `words` it covers.

        With `more_follow`, it stops before the last words if later words could extend them to a match.
        """
        pauses = [i for i in range(1, len(words)) if words[i].start - words[i - 1].end > _LONGEST_PAUSE]
        stops = [*pauses, len(words)]
        kept: list[Word] = []
        matches = []
        position = 0
        while position < len(words):
            stop = stops[bisect.bisect_right(stops, position)]
            match, written, length, is_open = self.read(
                words[position : min(stop, position + _LONGEST_MATCH)]
            )
            if is_open and more_follow and stop == len(words):
                break
            if match and match.confidence >= self.min_confidence:
                matches.append(match)
                kept += match.words if self.spots else written
            elif not self.spots:
                kept += words[position : position + length]
            position += length
        return Settled(tuple(kept), False, tuple(matches) if self.spots else ()), position


class LivePhraseSpotter:
    """A streaming decoder that holds stable words back for as long as they may be the start of a phrase."""

    def __init__(self, decoder: LiveDecoder, spotter: PhraseSpotter) -> None:
        self._decoder = decoder
        self._spotter = spotter
        self._held: list[Word] = []
        self.unsettled: list[Word] = []

    def advance(self, output: NetworkOutput) -> Settled:
        return self._spot(self._decoder.advance(output))

    def end_utterance(self) -> Settled:
        return self._spot(self._decoder.end_utterance())

    def _spot(self, settled: Settled) -> Settled:
        self._held += settled.words
        found, used = self._spotter.find(self._held, more_follow=not self._decoder.is_between_utterances)
        del self._held[:used]
        guess, _ = self._spotter.find([*self._held, *self._decoder.unsettled])
        self.unsettled = list(guess.words)
        return found._replace(ends_utterance=settled.ends_utterance)
