"""Errors that the user can put right, and how programs report them."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class AsrkitError(Exception):
    """A fault in the input. The message names the place, the cause and the way out."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest of `known`, or nothing if none is near.

    >>> suggestion("num_epoch", ["num_epochs", "seed"])
    ' Did you mean num_epochs?'
    """
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items, and count the rest.

    >>> some("abcd", limit=2)
    'a, b and 2 more'
    """
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


@contextmanager
def reported_errors() -> Iterator[None]:
    """End the program with one line, not a traceback, on bad input, a file error or Ctrl-C."""
    try:
        yield
    except AsrkitError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.strerror is None:
            raise
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error.strerror}"
        )
    except KeyboardInterrupt:
        sys.exit(130)
