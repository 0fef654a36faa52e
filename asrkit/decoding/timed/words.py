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
    """A spoken word. One that was aligned also carries what its text has around it, which is not spoken."""

    text: str
    start: float
    end: float
    confidence: float
    """From 0 to 1. From `transcribe`, the probability that the word is right; else how well it fits the sound."""
    tokens: tuple[Token, ...] = ()
    before: str = dataclasses.field(default="", repr=False)
    """What leads up to it, such as a dash that opens its line."""
    after: str | None = dataclasses.field(default=None, repr=False)
    """What follows it, such as " [laughs] ", a space, or nothing in Chinese. None if it was recognised."""
    channel: int | None = dataclasses.field(default=None, repr=False)
    """Counted from 1, if the recording has a speaker on each of its channels."""


@dataclass(frozen=True)
class Match:
    """A sentence of a grammar, or a phrase that was spotted."""

    words: tuple[Word, ...]
    confidence: float
    rule: str = ""
    """The public rule of a JSGF grammar that it follows."""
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
    """The start and end of each stretch that has no words because it was left out: when transcribing, what was
    not taken for speech; when aligning, speech that is not in the text."""
    matches: tuple[Match, ...] | None = None
    """With a grammar, or when spotting, the sentences that the words make."""

    @property
    def confidence(self) -> float:
        """The mean of the words', which is the share of them that is expected to be right; 0 without words."""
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

    def moved(time: float) -> float:
        return shift_time(time, offset, end)

    tokens = tuple(Token(token.text, moved(token.start), moved(token.end)) for token in word.tokens)
    return dataclasses.replace(word, start=moved(word.start), end=moved(word.end), tokens=tokens)


def shift_match(match: Match, offset: float, end: float) -> Match:
    return dataclasses.replace(match, words=tuple(shift_word(word, offset, end) for word in match.words))
