"""Following each word as it was written through the passes of normalisation."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from asrkit.lang.text.replacements import Replacement
from asrkit.lang.text.scripts import character_cuts

_FIELD = re.compile(r"\S+")


class TextSpan(NamedTuple):
    """A stretch of a text, beside what it became."""

    text: str
    """As written, with its punctuation. A phrase that one rule replaces, or a mark, may hold spaces."""
    words: tuple[str, ...]
    """Normalised: several for "well-known", and none for a dash or for a mark that is removed."""
    start: int
    """Where `text` begins in the whole text. Only white space lies between one word's end and the next."""

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def _piece_starts(text: str, by_character: bool) -> Iterator[int]:
    for field in _FIELD.finditer(text):
        yield field.start()
        if by_character:
            yield from (field.start() + cut for cut in character_cuts(field[0]))


class TracedText:
    """A text that knows, as it is changed, which written piece each of its characters came from."""

    def __init__(self, written: str, by_character: bool) -> None:
        self._written = written
        self._starts = [*_piece_starts(written, by_character), len(written)]
        self._text = written[self._starts[0] :]
        self._origins: list[int] = []
        for piece, (start, end) in enumerate(itertools.pairwise(self._starts)):
            self._origins += [piece] * (end - start)
        self._joined: set[int] = set()
        """The pieces that make one written word with the piece before them."""

    def _parts(self, start: int, end: int) -> Iterator[tuple[int, str]]:
        """Yield the pieces that a stretch of the present text came from, each with its share of it."""
        for piece, origins in itertools.groupby(self._origins[start:end]):
            length = len(list(origins))
            yield piece, self._text[start : start + length]
            start += length

    def _join(self, start: int, end: int) -> None:
        self._joined.update(range(self._origins[start] + 1, self._origins[end - 1] + 1))

    def transform(self, change: Callable[[str], str]) -> None:
        """Apply a change that never looks from one piece into the next."""
        parts = [(piece, change(text)) for piece, text in self._parts(0, len(self._text))]
        self._text = "".join(text for _, text in parts)
        self._origins = [piece for piece, text in parts for _ in text]

    def replace(self, replacement: Replacement) -> None:
        """Apply a pass. The pieces that one match changes become one written word."""
        origins = []
        done = 0
        for match in replacement.pattern.finditer(self._text):
            new = replacement.replace(match)
            if new == match[0]:
                continue
            self._join(*match.span())
            origins += self._origins[done : match.start()]
            origins += [self._origins[match.start()]] * len(new)
            done = match.end()
        self._origins = origins + self._origins[done:]
        self._text = replacement.apply(self._text)

    def written_words(self, words_of: Callable[[str], Sequence[str]]) -> list[TextSpan]:
        """Return the written words, given how a run of text without spaces becomes normalised words."""
        num_pieces = len(self._starts) - 1
        words: list[list[str]] = [[] for _ in range(num_pieces)]
        for field in _FIELD.finditer(self._text):
            whole = list(words_of(field[0]))
            apart = [(piece, words_of(text)) for piece, text in self._parts(*field.span())]
            if [word for _, part in apart for word in part] == whole:
                for piece, part in apart:
                    words[piece] += part
            else:
                self._join(*field.span())
                words[self._origins[field.start()]] += whole

        firsts = [piece for piece in range(num_pieces) if piece not in self._joined]
        result = []
        for first, last in itertools.pairwise([*firsts, num_pieces]):
            text = self._written[self._starts[first] : self._starts[last]].rstrip()
            normalized = tuple(itertools.chain.from_iterable(words[first:last]))
            result.append(TextSpan(text, normalized, self._starts[first]))
        return result
