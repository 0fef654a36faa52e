"""A `lexicon.txt` that asrkit wrote, of which only the entries in use are parsed."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.lang.lexicon.entries import Spelling


class StoredLexicon(Mapping[str, list[Spelling]]):
    """Parsing 125,000 entries takes longer than recognising a sentence does, and more memory."""

    def __init__(self, path: Path, tokens: Collection[str]) -> None:
        self._path = path
        self._tokens = set(tokens)
        self._lines = sorted((line for line in read_text(path).split("\n") if line.strip()), key=_word)

    def __getitem__(self, word: str) -> list[Spelling]:
        first = bisect.bisect_left(self._lines, word, key=_word)
        last = bisect.bisect_right(self._lines, word, first, key=_word)
        if first == last:
            raise KeyError(word)
        spellings = [tuple(line.split()[1:]) for line in self._lines[first:last]]
        if not all(spelling and self._tokens.issuperset(spelling) for spelling in spellings):
            raise AsrkitError(
                f'{self._path}: "{word}" is not spelt with the tokens of tokens.txt. Correct it.'
            )
        return list(dict.fromkeys(spellings))

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(map(_word, self._lines)))

    def __len__(self) -> int:
        return sum(1 for _ in itertools.groupby(map(_word, self._lines)))


def _word(line: str) -> str:
    return line.split(maxsplit=1)[0]
