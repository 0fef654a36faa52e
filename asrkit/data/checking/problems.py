"""What can be wrong with a corpus, and the list of what is."""

from __future__ import annotations

import itertools
import sqlite3
from collections.abc import Iterator

LEFT_OUT, REPAIRED, NOTED = "left out", "repaired", "note"
KINDS = {
    **dict.fromkeys(
        ("unreadable line", "duplicate", "no transcript", "empty text", "text too long"), LEFT_OUT
    ),
    **dict.fromkeys(("missing audio", "empty audio", "truncated audio", "undecodable audio"), LEFT_OUT),
    **dict.fromkeys(("command", "segment outside its recording", "no such channel", "too long"), LEFT_OUT),
    **dict.fromkeys(("duplicate id", "segment past the end", "misstated length", "converted"), REPAIRED),
    **dict.fromkeys(("mixed rates", "mixed channels"), REPAIRED),
    **dict.fromkeys(
        ("speaking rate", "digits", "stray symbols", "not in the lexicon", "LM and lexicon"), NOTED
    ),
    **dict.fromkeys(
        ("channels that differ", "shared speaker", "shared sentence", "test sentence in the LM text"), NOTED
    ),
}
"""Each kind, and what is done about it."""


def printable(text: str) -> str:
    """Escape what a terminal would obey or a file could not hold."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() or c in "\u200c\u200d" else ascii(c)[1:-1] for c in text)
    )


class Problems:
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
        """Yield the problems kind by kind, the gravest first, and up to `most` of each."""
        for kind, count in ((kind, count) for kind, count in self.counts.items() if count):
            yield f"{KINDS[kind]}: {kind} ({count:,})"
            rows = self._database.execute("SELECT line FROM problems WHERE kind = ? ORDER BY rowid", (kind,))
            yield from (f"  {line}" for (line,) in itertools.islice(rows, most))
            if most is not None and count > most:
                yield f"  and {count - most:,} more"
