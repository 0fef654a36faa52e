"""What can be wrong with a corpus, and the list of what is."""

from __future__ import annotations

import itertools
import sqlite3
from collections.abc import Iterator

LEFT_OUT = "left out"
REPAIRED = "repaired"
NOTED = "note"
KINDS = {
    "unreadable line": LEFT_OUT,
    "duplicate": LEFT_OUT,
    "no transcript": LEFT_OUT,
    "empty text": LEFT_OUT,
    "missing value": LEFT_OUT,
    "text too long": LEFT_OUT,
    "missing audio": LEFT_OUT,
    "empty audio": LEFT_OUT,
    "truncated audio": LEFT_OUT,
    "undecodable audio": LEFT_OUT,
    "command": LEFT_OUT,
    "segment outside its recording": LEFT_OUT,
    "no such channel": LEFT_OUT,
    "too long": LEFT_OUT,
    "copy of other speech": LEFT_OUT,
    "earlier role": REPAIRED,
    "duplicate id": REPAIRED,
    "label before the text": REPAIRED,
    "mark in other brackets": REPAIRED,
    "segment past the end": REPAIRED,
    "misstated length": REPAIRED,
    "converted": REPAIRED,
    "mixed rates": REPAIRED,
    "mixed channels": REPAIRED,
    "speech in two roles": NOTED,
    "doubtful test utterance": NOTED,
    "doubtful texts": NOTED,
    "speaking rate": NOTED,
    "overlap": NOTED,
    "brackets": NOTED,
    "digits": NOTED,
    "stray symbols": NOTED,
    "not in the lexicon": NOTED,
    "LM and lexicon": NOTED,
    "channels that differ": NOTED,
    "shared speaker": NOTED,
    "shared sentence": NOTED,
    "test sentence in the LM text": NOTED,
}
"""Each kind, the gravest first, and what is done about it."""
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"


def printable(text: str) -> str:
    r"""Return the text with escapes for what a terminal would obey or a file could not hold.

    >>> print(printable("a\x1b[0m"))
    a\x1b[0m
    """
    if text.isprintable():
        return text
    letters = []
    for letter in text:
        is_harmless = letter.isprintable() or letter in _JOINERS
        letters.append(letter if is_harmless else ascii(letter).strip("'"))
    return "".join(letters)


class Problems:
    """Calling it reports one problem, so it is an importer's `Report`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE problems (kind TEXT, line TEXT)")
        self.counts = dict.fromkeys(KINDS, 0)

    def __call__(self, kind: str, place: str, cause: str) -> None:
        self.counts[kind] += 1
        self._database.execute("INSERT INTO problems VALUES (?, ?)", (kind, printable(f"{place}: {cause}")))

    def total(self, action: str) -> int:
        return sum(count for kind, count in self.counts.items() if KINDS[kind] == action)

    def lines(self, most: int | None = None) -> Iterator[str]:
        """Yield the problems kind by kind, and up to `most` of each."""
        for kind, count in self.counts.items():
            if not count:
                continue
            yield f"{KINDS[kind]}: {kind} ({count:,})"
            rows = self._database.execute("SELECT line FROM problems WHERE kind = ? ORDER BY rowid", (kind,))
            for (line,) in itertools.islice(rows, most):
                yield f"  {line}"
            if most is not None and count > most:
                yield f"  and {count - most:,} more"
