"""Words with times and confidences. Times are in seconds from the start of the recording."""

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
    """A spoken word. An aligned word also has the unspoken text on each side of it."""

    text: str
    start: float
    end: float
    confidence: float
    """From 0 to 1. From `transcribe`, the probability that the word is right; from `align`, its acoustic fit."""
    tokens: tuple[Token, ...] = ()
    before: str = dataclasses.field(default="", repr=False)
    """The unspoken text before it, such as a dash that begins its line."""
    after: str | None = dataclasses.field(default=None, repr=False)
    """The unspoken text after it, such as " [laughs] ", a space, or "" in Chinese. None for a recognised word."""
    channel: int | None = dataclasses.field(default=None, repr=False)
    """Counted from 1, if the recording has a speaker on each of its channels."""


@dataclass(frozen=True)
class Match:
    """A sentence of a grammar, or a phrase that was spotted."""

    words: tuple[Word, ...]
    confidence: float
    rule: str = ""
    """The public JSGF rule that matched."""
    tags: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @property
    def start(self) -> float:
        return self.words[0].start

    @property
    def end(self) -> float:
        return self.words[-1].end


@dataclass(frozen=True)
class Transcription:
    words: tuple[Word, ...]
    duration: float
    skipped: tuple[tuple[float, float], ...] = ()
    """The start and end of each segment that was left out. For `transcribe` that is audio which voice activity
    detection rejected, and for `align` it is speech that the text lacks."""
    matches: tuple[Match, ...] | None = None
    """With a grammar, or when spotting, the sentences or phrases that were found."""

    @property
    def confidence(self) -> float:
        """The mean confidence of the words, which is the expected share of right ones; 0 without words."""
        return sum(word.confidence for word in self.words) / max(1, len(self.words))

    @property
    def text(self) -> str:
        """The words with spaces between them, or an aligned text as it was written, on one line."""
        parts = [word.before + word.text + (" " if word.after is None else word.after) for word in self.words]
        return "".join(parts).strip()


def shift_time(time: float, offset: float, end: float) -> float:
    """Return the time `offset` seconds later, but between 0 and `end`, to the millisecond."""
    return min(round(max(time + offset, 0.0), 3), end)


def shift_word(word: Word, offset: float, end: float) -> Word:
    """Return the word with `shift_time` of all its times."""

    def shift(time: float) -> float:
        return shift_time(time, offset, end)

    tokens = tuple(Token(token.text, shift(token.start), shift(token.end)) for token in word.tokens)
    return dataclasses.replace(word, start=shift(word.start), end=shift(word.end), tokens=tokens)


def shift_match(match: Match, offset: float, end: float) -> Match:
    return dataclasses.replace(match, words=tuple(shift_word(word, offset, end) for word in match.words))
