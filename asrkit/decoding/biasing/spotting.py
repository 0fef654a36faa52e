"""Finding the user's phrases among recognised words, and writing them as the user did."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from asrkit.decoding.live import LiveDecoder, Settled
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.timed.words import Match, Word
from asrkit.lang.grammars.grammar import Arc, Grammar

_LONGEST_PAUSE = 1.0
"""Seconds between two words of a phrase. So long a pause ends a stream's utterance too."""


def as_match(words: Sequence[Word], arcs: Sequence[Arc], confidence: float) -> Match:
    """Return the words that a grammar's `arcs` read, in their written forms."""
    written: list[Word] = []
    for word, arc in zip(words, arcs, strict=True):
        if arc.word.written:
            written.append(dataclasses.replace(word, text=arc.word.written))
        else:
            before = written.pop()
            lowest = min(before.confidence, word.confidence)
            written.append(Word(before.text, before.start, word.end, lowest, before.tokens + word.tokens))
    return Match(tuple(written), confidence, arcs[0].rule, tuple(tag for arc in arcs for tag in arc.tags))


@dataclass(frozen=True)
class PhraseSpotter:
    grammar: Grammar
    spots: bool
    """Whether all other words are left out."""
    min_confidence: float = 0.0

    def find(self, words: Sequence[Word], more_follow: bool = False) -> tuple[Settled, int]:
        """Return the result, and how many of the words it covers: all, unless those that follow may matter."""
        texts = [word.text for word in words]
        pauses = [i for i in range(1, len(words)) if words[i].start - words[i - 1].end > _LONGEST_PAUSE]
        stops = [*pauses, len(words)]
        kept: list[Word] = []
        matches = []
        position = 0
        while position < len(words):
            stop = stops[bisect.bisect_right(stops, position)]
            arcs, is_open = self.grammar.read(texts, position, stop)
            if is_open and more_follow and stop == len(words):
                break
            own = words[position : position + max(1, len(arcs))]
            position += len(own)
            confidence = min(word.confidence for word in own)
            if arcs and confidence >= self.min_confidence:
                matches.append(as_match(own, arcs, confidence))
                kept += matches[-1].words
            elif not self.spots:
                kept += own
        return Settled(tuple(kept), False, tuple(matches) if self.spots else ()), position


class LivePhraseSpotter:
    """A `Live` that holds settled words back for as long as they may begin a phrase."""

    def __init__(self, decoder: LiveDecoder, finder: PhraseSpotter) -> None:
        self._decoder = decoder
        self._finder = finder
        self._held: list[Word] = []
        self.unsettled: list[Word] = []

    def advance(self, output: NetworkOutput) -> Settled:
        return self._pass_on(self._decoder.advance(output))

    def end_utterance(self) -> Settled:
        return self._pass_on(self._decoder.end_utterance())

    def _pass_on(self, settled: Settled) -> Settled:
        self._held += settled.words
        found, used = self._finder.find(self._held, more_follow=not self._decoder.is_between_utterances)
        del self._held[:used]
        guess, _ = self._finder.find([*self._held, *self._decoder.unsettled])
        self.unsettled = list(guess.words)
        return found._replace(ends_utterance=settled.ends_utterance)
