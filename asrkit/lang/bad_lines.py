"""The rule for bad lines in lexicons and LMs: a few are reported and left out, and many are an error."""

from __future__ import annotations

import logging
from pathlib import Path

from asrkit.core.errors import AsrkitError

_NAMED = 10
"""This many bad lines are reported one by one. A file that is mostly good may always have this many."""
_LARGEST_SHARE = 0.05
_log = logging.getLogger(__name__)


class BadLines:
    """The lines of a file, or of one section of it, that cannot be used."""

    def __init__(self, path: Path) -> None:
        self.count = 0
        self._path = path
        self._messages: list[str] = []

    def add(self, number: int, cause: str) -> None:
        """Record a bad line. `cause` should also say how to correct it."""
        self.count += 1
        if self.count <= _NAMED:
            self._messages.append(f"{self._path}:{number}: {cause}")

    def refuse_if_many(self, good: int) -> None:
        """Raise an error if half of the lines are bad, or over ten and over a twentieth."""
        if self.count == 0:
            return
        total = self.count + good
        if self.count >= good or self.count > max(_NAMED, _LARGEST_SHARE * total):
            raise AsrkitError(f"{self._messages[0]} ({self.count:,} of {total:,} lines cannot be used)")

    def report(self, good: int) -> None:
        """Warn that the bad lines are left out, or raise an error if they are many compared with the `good` ones."""
        self.refuse_if_many(good)
        for message in self._messages:
            _log.warning(f"{message} (the line is left out)")
        if self.count > _NAMED:
            _log.warning(f"{self._path}: {self.count - _NAMED:,} more bad lines are left out.")
