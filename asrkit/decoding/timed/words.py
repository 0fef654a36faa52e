"""What is said in a recording, and when. Times are seconds from its start."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class Token:
    """A phone, a character or a BPE piece."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Word:
    text: str
    start: float
    end: float
    confidence: float
    """From 0 to 1. It ranks words by how likely they are to be right, and is no calibrated probability."""
    tokens: tuple[Token, ...] = ()


@dataclass(frozen=True)
class Transcription:
    words: tuple[Word, ...]
    duration: float

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


def placed(word: Word, offset: float, end: float) -> Word:
    """Return the word `offset` seconds later, but between 0 and `end`, to the millisecond."""

    def times(part: Word | Token) -> tuple[float, float]:
        start, stop = (min(round(max(time + offset, 0.0), 3), end) for time in (part.start, part.end))
        return start, stop

    start, stop = times(word)
    tokens = tuple(Token(token.text, *times(token)) for token in word.tokens)
    return dataclasses.replace(word, start=start, end=stop, tokens=tokens)
