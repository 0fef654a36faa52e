"""Saying which words of an LM are left out."""

from __future__ import annotations

import logging
from collections.abc import Collection

from asrkit.core.errors import some

_NAMED = 10
_log = logging.getLogger(__name__)


def warn_of_words(words: Collection[str], total: int, source: object, fate: str) -> None:
    """Count and name `words`, if there are any, among the `total` different words of `source`."""
    if words:
        _log.warning(f"{len(words):,} of the {total:,} words of {source} {fate}: {some(words, _NAMED)}")
