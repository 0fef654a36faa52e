"""Phrases and grammars for a model that writes word pieces, with capitals and punctuation.

The search returns the model's own text, so the user's words are found in it by their letters.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import regex

from asrkit.decoding.biasing.grammar_decoder import GrammarDecoder, GrammarResult, token_confidence
from asrkit.decoding.biasing.phrases import PhraseSpotter, Spotted, as_match
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.search.piece_search import Decoded, PieceSearch
from asrkit.decoding.timed.words import Word, shift_match
from asrkit.lang.grammars.grammar import END, START, Arc, Grammar
from asrkit.lang.graphs.grammar_graphs import build_grammar_lg
from asrkit.lang.graphs.letters import PieceTokenizer, fold_grammar, fold_word
from asrkit.lang.lexicon.tokenizer import Tokenizer

TimeWords = Callable[[DecodeResult, NetworkOutput, Pipeline, Tokenizer], list[Word]]
_GRAMMAR_SEARCH = SearchConfig(beam=30.0, max_contexts=12)
_PUNCTUATION_BEFORE = regex.compile(r"^\p{P}*")
_PUNCTUATION_AFTER = regex.compile(r"\p{P}*$")


@dataclass(frozen=True)
class WrittenSpotter(PhraseSpotter):
    """In running text, a phrase keeps the model's punctuation around it. If the list is all in one case, the model's
    capitals are kept too.
    """

    @cached_property
    def _arcs_reading(self) -> dict[tuple[int, str], list[Arc]]:
        index: dict[tuple[int, str], list[Arc]] = {}
        for state, arcs in enumerate(fold_grammar(self.grammar).arcs):
            for arc in arcs:
                for letters in arc.word.spellings:
                    index.setdefault((state, "".join(letters)), []).append(arc)
        return index

    @cached_property
    def _longest_spelling(self) -> int:
        return max(len(letters) for _, letters in self._arcs_reading)

    @cached_property
    def _has_case(self) -> bool:
        text = "".join(arc.word.written for arcs in self.grammar.arcs for arc in arcs)
        return not (text.islower() or text.isupper())

    def read(self, words: Sequence[Word]) -> Spotted:
        folded = [fold_word(word.text) for word in words]
        edges = [0, *itertools.accumulate(map(len, folded))]
        text = "".join(folded)
        # For each position in the text, the cheapest path into each state: its cost, and its arcs with their ends.
        paths: dict[int, dict[int, tuple[float, tuple[tuple[Arc, int], ...]]]] = {0: {START: (0.0, ())}}
        longest: tuple[tuple[Arc, int], ...] = ()
        while paths and folded[0]:
            start = min(paths)
            for state, (cost, path) in paths.pop(start).items():
                if state == END and start in edges:
                    longest = path
                for stop in range(start + 1, min(len(text), start + self._longest_spelling) + 1):
                    for arc in self._arcs_reading.get((state, text[start:stop]), ()):
                        reached = paths.setdefault(stop, {})
                        if arc.target not in reached or cost + arc.cost < reached[arc.target][0]:
                            reached[arc.target] = (cost + arc.cost, (*path, (arc, stop)))
        if not longest:
            return Spotted(None, words[:1], 1)

        arcs, stops = zip(*longest)
        parts = [_cut(words, edges, start, stop) for start, stop in zip((0, *stops), stops)]
        own = words[: edges.index(stops[-1])]
        match = as_match(parts, arcs, min(word.confidence for word in own))
        if not self._has_case and fold_word(match.text) == text[: stops[-1]]:
            return Spotted(match, own, len(own))
        return Spotted(match, _punctuate(match.words, own), len(own))


def _cut(words: Sequence[Word], edges: Sequence[int], start: int, stop: int) -> Word:
    """Return the time and the confidence of the letters from `start` up to `stop`. Word i begins at `edges[i]`."""
    first = bisect.bisect_right(edges, start) - 1
    last = bisect.bisect_left(edges, stop) - 1

    def time(index: int, letter: int) -> float:
        return float(np.interp(letter, edges[index : index + 2], [words[index].start, words[index].end]))

    touched = words[first : last + 1]
    is_whole = (edges[first], edges[last + 1]) == (start, stop)
    tokens = tuple(token for word in touched for token in word.tokens) if is_whole else ()
    return Word("", time(first, start), time(last, stop), min(word.confidence for word in touched), tokens)


def _punctuate(listed: Sequence[Word], recognized: Sequence[Word]) -> list[Word]:
    """Return the words as they are listed, with the punctuation that the model wrote around them."""
    texts = [word.text for word in listed]
    before, after = (
        _PUNCTUATION_BEFORE.findall(recognized[0].text)[0],
        _PUNCTUATION_AFTER.findall(recognized[-1].text)[0],
    )
    texts[0] = before + texts[0].removeprefix(before)
    texts[-1] += after[1:] if after and texts[-1].endswith(after[0]) else after
    return [dataclasses.replace(word, text=text) for word, text in zip(listed, texts)]


class WrittenGrammarDecoder(GrammarDecoder):
    """Its confidence is the loss per token alone: such a model writes nothing for silence, so the loss is large."""

    def __init__(
        self,
        grammar: Grammar,
        free: Pipeline,
        tokenizer: PieceTokenizer,
        frame_seconds: float,
        min_confidence: float,
        time_words: TimeWords,
    ) -> None:
        self._tokenizer = tokenizer
        self._frame_seconds = frame_seconds
        self._min_confidence = min_confidence
        self._time_words = time_words
        self._spotter = WrittenSpotter(grammar, spots=True)
        self._free = free
        letters = build_grammar_lg(fold_grammar(grammar), tokenizer.letters)
        self._constrained = free.with_graph(dataclasses.replace(free.graph, letters=letters), _GRAMMAR_SEARCH)

    def _search(self, pipeline: Pipeline, output: NetworkOutput) -> Decoded:
        assert isinstance(pipeline.search, PieceSearch)
        return pipeline.search.search(
            pipeline.searched_frames(output), pipeline.graph, pipeline.config, pipeline.scales
        )

    def _spoken_frames(self, result: DecodeResult) -> np.ndarray:
        pieces = (self._free.graph.words[label] for label in result.labels)
        return result.label_frames[[bool(fold_word(piece)) for piece in pieces]]

    def _listen(self, output: NetworkOutput) -> tuple[np.ndarray, Callable[[], float]]:
        result, score = self._search(self._free, output)
        return self._spoken_frames(result), lambda: score

    def _decode_sentence(self, output: NetworkOutput, start: float, free_score: float) -> GrammarResult:
        result, score = self._search(self._constrained, output)
        words = (
            self._time_words(result, output, self._constrained, self._tokenizer) if result.complete else []
        )
        words = [word for word in words if fold_word(word.text)]
        match = self._spotter.read(words).match if words else None
        if match is None:
            return GrammarResult(start, None, math.inf, is_accepted=False)
        loss = free_score - score
        confidence = token_confidence(loss, len(self._spoken_frames(result)), free_score)
        match = shift_match(dataclasses.replace(match, confidence=confidence), start, math.inf)
        return GrammarResult(start, match, loss, confidence >= self._min_confidence)


def build_spotter(
    grammar: Grammar, tokenizer: Tokenizer, spots: bool, min_confidence: float
) -> PhraseSpotter:
    """Return the spotter that suits a model's tokens."""
    return (WrittenSpotter if isinstance(tokenizer, PieceTokenizer) else PhraseSpotter)(
        grammar, spots, min_confidence
    )


def build_grammar_decoder(
    grammar: Grammar,
    free: Pipeline,
    tokenizer: Tokenizer,
    frame_seconds: float,
    min_confidence: float,
    time_words: TimeWords,
) -> GrammarDecoder:
    """Return the decoder that suits a model's tokens. `time_words` is the network's."""
    if isinstance(tokenizer, PieceTokenizer):
        return WrittenGrammarDecoder(grammar, free, tokenizer, frame_seconds, min_confidence, time_words)
    return GrammarDecoder(grammar, free, tokenizer, frame_seconds, min_confidence)
