"""Decoding with a grammar, and rejecting out-of-grammar audio.

The search always returns a sentence of the grammar, so out-of-grammar audio needs a rejection test. The sentence's
acoustic score is compared with those of the free hypothesis, which is decoded without the grammar, and of silence.
The confidence is the lower of

    exp(−loss / tokens), where loss = free − sentence, and
    (sentence − silence) / (the sum of each frame's best score − silence).

The loss per token varies far more for a short sentence than for a long one, especially where the model is unsure.
So a short sentence counts as tokens − 2 · free, up to 13 tokens. (`free` is a log probability, so it is negative.)
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from asrkit.core.errors import some
from asrkit.decoding.alignment.forced import (
    acoustic_score,
    align_words,
    nonspeech_tokens,
    spell_groups,
)
from asrkit.decoding.biasing.phrases import as_match
from asrkit.decoding.live import LiveDecoder, Settled
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import GraphSearch, SearchConfig
from asrkit.decoding.timed.words import Match, Word, shift_match
from asrkit.lang.grammars.grammar import Grammar
from asrkit.lang.graphs.grammar_graphs import build_grammar_lg
from asrkit.lang.lexicon.tokenizer import Tokenizer

DEFAULT_MIN_CONFIDENCE = 0.3
_SEARCH = SearchConfig(beam=60.0)
"""A wide beam: a grammar's graph is small, and its best complete path may be far below a path that cannot end."""
_EXTRA_TOKENS_PER_NAT = 2.0
_SHORT_SENTENCE = 13
"""In tokens."""
_SHORTEST_PAUSE = 0.6
"""A pause of this many seconds without a token may separate two sentences."""
_SPLIT_COST = 3.0
"""Two sentences must fit better than one by this much, in natural-log units."""
_log = logging.getLogger(__name__)


def _run_search(pipeline: Pipeline, output: NetworkOutput) -> GraphSearch:
    search = pipeline.new_graph_search()
    search.advance(pipeline.searched_frames(output))
    return search


class GrammarResult(NamedTuple):
    """The grammar's best sentence for a span of frames, and whether it is accepted."""

    start: float
    """In seconds."""
    match: Match | None
    """None if the frames are too few for any sentence."""
    loss: float
    """The free hypothesis's acoustic score, minus the sentence's."""
    is_accepted: bool


def accepted_matches(results: Sequence[GrammarResult]) -> list[Match]:
    return [result.match for result in results if result.match and result.is_accepted]


def report_rejections(results: Sequence[GrammarResult], place: str) -> None:
    def describe(result: GrammarResult) -> str:
        match = result.match
        best = f'"{match.text}", confidence {match.confidence:.2f}' if match else "no sentence fits"
        return f"{result.start:.1f} s ({best})"

    if rejected := [describe(result) for result in results if not result.is_accepted]:
        _log.warning(
            f"{place}: the grammar rejected the sound from {some(rejected)}. A lower --min-confidence accepts more."
        )


def token_confidence(loss: float, tokens: int, free_score: float) -> float:
    """Return exp(−loss / tokens), with a short sentence counted as longer."""
    counted_tokens = max(tokens, min(tokens - _EXTRA_TOKENS_PER_NAT * free_score, _SHORT_SENTENCE))
    return math.exp(-max(0.0, loss) / counted_tokens)


def _slice_output(output: NetworkOutput, frames: slice) -> NetworkOutput:
    return NetworkOutput(output.log_probs[frames], None if output.encoded is None else output.encoded[frames])


class GrammarDecoder:
    """`free` is the model's pipeline without the grammar."""

    def __init__(
        self,
        grammar: Grammar,
        free: Pipeline,
        tokenizer: Tokenizer,
        frame_seconds: float,
        min_confidence: float,
    ) -> None:
        self._grammar = grammar
        self._free = free
        self._tokenizer = tokenizer
        self._frame_seconds = frame_seconds
        self._min_confidence = min_confidence
        graph = build_grammar_lg(grammar, tokenizer)
        self._constrained = free.with_graph(graph, _SEARCH)

    def decode(self, output: NetworkOutput) -> list[GrammarResult]:
        """Return the sentences of one utterance, accepted or not, in their order."""
        results, _ = self._split_in_pauses(output, 0)
        return results

    def _listen(self, output: NetworkOutput) -> tuple[np.ndarray, Callable[[], float]]:
        """Return the frames that have a spoken token, and a function for the free hypothesis's acoustic score."""
        spoken = np.flatnonzero(~np.isin(output.log_probs.argmax(1), nonspeech_tokens(self._tokenizer)))
        return spoken, lambda: _run_search(self._free, output).hypothesis().acoustic_score

    def _split_in_pauses(self, output: NetworkOutput, first_frame: int) -> tuple[list[GrammarResult], float]:
        """Decode the frames as one sentence, and recursively as two parts that are split at the longest pause.

        Return the better of the two results, and the free hypothesis's acoustic score.
        """
        start = first_frame * self._frame_seconds
        spoken, score_freely = self._listen(output)
        pauses = np.diff(spoken)
        if pauses.max(initial=0) * self._frame_seconds < _SHORTEST_PAUSE:
            free_score = score_freely()
            return [self._decode_sentence(output, start, free_score)], free_score

        cut = int(spoken[pauses.argmax()] + pauses.max() // 2)
        before, score_before = self._split_in_pauses(_slice_output(output, slice(cut)), first_frame)
        after, score_after = self._split_in_pauses(_slice_output(output, slice(cut, None)), first_frame + cut)
        parts = before + after
        free_score = score_before + score_after
        whole = self._decode_sentence(output, start, free_score)
        fits_better = sum(part.loss for part in parts) + _SPLIT_COST < whole.loss
        is_split = any(part.is_accepted for part in parts) and (fits_better or not whole.is_accepted)
        return parts if is_split else [whole], free_score

    def _decode_sentence(self, output: NetworkOutput, start: float, free_score: float) -> GrammarResult:
        x = output.log_probs
        search = _run_search(self._constrained, output)
        result = search.finish()
        spelt = (
            spell_groups(self._constrained.graph.group(result.labels), self._tokenizer)
            if result.complete
            else []
        )
        words = align_words(
            x, spelt, self._tokenizer, self._frame_seconds, self._constrained.scales["blank_penalty"]
        )
        if not words:
            return GrammarResult(start, None, math.inf, is_accepted=False)

        loss = free_score - search.hypothesis().acoustic_score
        tokens = sum(len(word.spellings[0]) for word in spelt)
        silence = acoustic_score(x, [], self._tokenizer)
        explained = acoustic_score(x, spelt, self._tokenizer) - silence
        share = explained / max(explained, float(x.max(1).sum()) - silence) if explained > 0 else 0.0
        confidence = min(token_confidence(loss, tokens, free_score), share)
        match = as_match(words, self._grammar.read(result.words).arcs, confidence)
        return GrammarResult(
            start, shift_match(match, start, math.inf), loss, confidence >= self._min_confidence
        )


class LiveGrammarDecoder:
    """A streaming decoder that decodes each utterance with the grammar when it ends. It has no partial results."""

    def __init__(self, decoder: LiveDecoder, grammar_decoder: GrammarDecoder, frame_seconds: float) -> None:
        self._decoder = decoder
        self._grammar_decoder = grammar_decoder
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
        matches = tuple(
            shift_match(match, offset, math.inf)
            for match in accepted_matches(self._grammar_decoder.decode(whole))
        )
        return Settled(tuple(word for match in matches for word in match.words), bool(matches), matches)
