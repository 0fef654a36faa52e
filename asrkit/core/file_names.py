"""The name of the file that holds one utterance's output."""

from __future__ import annotations

import hashlib
import logging
from urllib.parse import quote

_LONGEST_NAME = 255
"""Bytes, on most file systems."""
_log = logging.getLogger(__name__)


def file_name_for(key: str, ending: str) -> str:
    """Return a name that no other id gets, and that fits in a folder.

    The id is percent-encoded. If that is too long, letters beyond ASCII stay as they are. If that is too long as
    well, its end gives way to a hash, with a warning.

    >>> file_name_for("a/é", ".txt")
    'a%2F%C3%A9.txt'
    """
    room = _LONGEST_NAME - len(ending.encode())
    escaped = quote(key, safe="")
    if len(escaped) <= room:
        return escaped + ending
    readable = "".join(quote(letter, safe="") if letter.isascii() else letter for letter in key)
    if len(readable.encode()) <= room:
        return readable + ending
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    beginning = readable.encode()[: room - len(digest) - 1].decode(errors="ignore")
    name = f"{beginning}-{digest}{ending}"
    _log.warning(f"{key} is too long for a file's name, so its file is named {name}")
    return name
