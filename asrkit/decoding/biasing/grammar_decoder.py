"""Hearing the sentences of a grammar, and rejecting other sound.

The search always returns a sentence of the grammar, so out-of-grammar audio needs a rejection test. A sentence must
explain the sound nearly as well as the free reading, which the model finds without the grammar, and clearly better
than silence does. With their acoustic scores, its confidence is the lower of

    exp((sentence − free) / tokens)   and   (sentence − silence) / (the best token of each frame − silence).

The loss of a short sentence varies far more per token than that of a long one, above all where the model is unsure.
So it counts as 2 tokens more for each natural-log unit by which the free reading falls short of certainty, up to 13.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asrkit.core.errors import some
from asrkit.decoding.alignment.forced import (
    acoustic_score,
    align_words,
    quiet_tokens,
    spell_groups,
)
from asrkit.decoding.biasing.spotting import as_match
from asrkit.decoding.live import LiveDecoder, Settled
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import GraphSearch, SearchConfig
from asrkit.decoding.timed.words import Match, Word, shift_match
from asrkit.lang.grammars.grammar import Grammar
from asrkit.lang.graphs.grammar_graphs import build_grammar_lg
from asrkit.lang.lexicon.speller import Speller

DEFAULT_MIN_CONFIDENCE = 0.3
_SEARCH = SearchConfig(beam=60.0)
"""A grammar is small, and its sentence may lie far behind a path that cannot end."""
_TOKENS_OF_DOUBT = 2.0
_SHORT_SENTENCE = 13
"""Tokens."""
_SHORTEST_PAUSE = 0.6
"""Seconds without a token, in which one sentence may end and another begin."""
_SPLIT_COST = 3.0
"""In natural-log units. Where one sentence fits as well as two, it is one."""
_log = logging.getLogger(__name__)


def _searched(pipeline: Pipeline, output: NetworkOutput) -> GraphSearch:
    search = pipeline.new_graph_search()
    search.advance(pipeline.searched_frames(output))
    return search


class GrammarResult(NamedTuple):
    """The best sentence for some frames."""

    start: float
    """Seconds."""
    match: Match | None
    """None if no sentence fits the frames at all."""
    loss: float
    """Its acoustic score below the free reading's."""
    is_accepted: bool


def accepted(verdicts: Sequence[GrammarResult]) -> list[Match]:
    return [verdict.match for verdict in verdicts if verdict.match and verdict.is_accepted]


def report_rejections(verdicts: Sequence[GrammarResult], place: str) -> None:
    def described(verdict: GrammarResult) -> str:
        match = verdict.match
        best = f'"{match.text}", confidence {match.confidence:.2f}' if match else "no sentence fits"
        return f"{verdict.start:.1f} s ({best})"

    if rejected := [described(verdict) for verdict in verdicts if not verdict.is_accepted]:
        _log.warning(
            f"{place}: the grammar rejected the sound from {some(rejected)}. A lower --min-confidence accepts more."
        )


def _sliced(output: NetworkOutput, frames: slice) -> NetworkOutput:
    return NetworkOutput(output.log_probs[frames], None if output.encoded is None else output.encoded[frames])


class GrammarDecoder:
    def __init__(
        self, grammar: Grammar, free: Pipeline, speller: Speller, frame_seconds: float, min_confidence: float
    ) -> None:
        self._grammar = grammar
        self._free = free
        self._speller = speller
        self._frame_seconds = frame_seconds
        self._min_confidence = min_confidence
        graph = build_grammar_lg(grammar, speller)
        self._bound = free.with_graph(graph, _SEARCH)

    def judge(self, output: NetworkOutput) -> list[GrammarResult]:
        """Return the sentences of one utterance, accepted or not, in their order."""
        verdicts, _ = self._split_in_pauses(output, 0)
        return verdicts

    def _split_in_pauses(self, output: NetworkOutput, first_frame: int) -> tuple[list[GrammarResult], float]:
        """Return the verdict on the whole or those on each side of its longest pause, and the free score."""
        start = first_frame * self._frame_seconds
        spoken = np.flatnonzero(~np.isin(output.log_probs.argmax(1), quiet_tokens(self._speller)))
        pauses = np.diff(spoken)
        if pauses.max(initial=0) * self._frame_seconds < _SHORTEST_PAUSE:
            free_score = _searched(self._free, output).hypothesis().acoustic_score
            return [self._verdict(output, start, free_score)], free_score

        cut = int(spoken[pauses.argmax()] + pauses.max() // 2)
        before, score_before = self._split_in_pauses(_sliced(output, slice(cut)), first_frame)
        after, score_after = self._split_in_pauses(_sliced(output, slice(cut, None)), first_frame + cut)
        parts = before + after
        free_score = score_before + score_after
        whole = self._verdict(output, start, free_score)
        fits_better = sum(part.loss for part in parts) + _SPLIT_COST < whole.loss
        is_split = any(part.is_accepted for part in parts) and (fits_better or not whole.is_accepted)
        return parts if is_split else [whole], free_score

    def _verdict(self, output: NetworkOutput, start: float, free_score: float) -> GrammarResult:
        x = output.log_probs
        search = _searched(self._bound, output)
        result = search.finish()
        spelt = spell_groups(self._bound.graph.group(result.labels), self._speller) if result.complete else []
        words = align_words(x, spelt, self._speller, self._frame_seconds, self._bound.scales["blank_penalty"])
        if not words:
            return GrammarResult(start, None, math.inf, is_accepted=False)

        loss = free_score - search.hypothesis().acoustic_score
        tokens = sum(len(word.spellings[0]) for word in spelt)
        counted_tokens = max(tokens, min(tokens - _TOKENS_OF_DOUBT * free_score, _SHORT_SENTENCE))
        silence = acoustic_score(x, [], self._speller)
        explained = acoustic_score(x, spelt, self._speller) - silence
        share = explained / max(explained, float(x.max(1).sum()) - silence) if explained > 0 else 0.0
        confidence = min(math.exp(-max(0.0, loss) / counted_tokens), share)
        match = as_match(words, self._grammar.read(result.words).arcs, confidence)
        return GrammarResult(
            start, shift_match(match, start, math.inf), loss, confidence >= self._min_confidence
        )


class LiveGrammarDecoder:
    """A `Live` that judges each utterance when it has ended, and guesses at nothing before."""

    def __init__(self, decoder: LiveDecoder, judge: GrammarDecoder, frame_seconds: float) -> None:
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
        matches = tuple(shift_match(match, offset, math.inf) for match in accepted(self._judge.judge(whole)))
        return Settled(tuple(word for match in matches for word in match.words), bool(matches), matches)
