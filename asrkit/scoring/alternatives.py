"""Choosing among the alternatives of a reference and a hypothesis, so that they differ least."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from asrkit.lang.text.trn import Network, first_reading


def _advance(errors: np.ndarray, network: Network, words: np.ndarray, direction: int = 1) -> np.ndarray:
    """Return Levenshtein's row after `network`: `errors[j]` is the fewest errors against the first j `words`.

    With `direction` -1 the network is read from its end.
    """
    positions = np.arange(len(errors), dtype=errors.dtype)
    for item in network[::direction]:
        if isinstance(item, str):
            reached = errors + 1
            reached[1:] = np.minimum(reached[1:], errors[:-1] + (words != item))
            errors = np.minimum.accumulate(reached - positions) + positions  # insertions
        else:
            errors = np.min([_advance(errors, option, words, direction) for option in item], axis=0)
    return errors


def _choose(network: Network, words: np.ndarray, before: np.ndarray, after: np.ndarray) -> list[str]:
    """Return the best reading, given the rows of what precedes the network and, backwards, of what follows it."""
    rows_after = []
    for item in reversed(network):
        if not isinstance(item, str):
            rows_after.append(after)
        after = _advance(after, [item], words[::-1], -1)

    reading = []
    for item in network:
        if isinstance(item, str):
            chosen = [item]
        else:
            after = rows_after.pop()
            totals = [(_advance(before, option, words) + after[::-1]).min() for option in item]
            chosen = _choose(item[np.argmin(totals)], words, before, after)
        before = _advance(before, [*chosen], words)
        reading += chosen
    return reading


def closest_reading(network: Network, words: Sequence[str]) -> list[str]:
    """Return the reading with the fewest errors against `words`. Of equal ones, it has the earliest alternatives.

    >>> closest_reading(["a", [["grey"], ["gray"]], [["um"], []], "cat"], ["a", "gray", "cat"])
    ['a', 'gray', 'cat']
    """
    if all(isinstance(item, str) for item in network):
        return first_reading(network)
    insertions = np.arange(len(words) + 1, dtype=np.int32)
    return _choose(network, np.array(words, dtype=object), insertions, insertions)


def closest_readings(ref: Network, hyp: Network) -> tuple[list[str], list[str]]:
    """Return a reading of each. Where both have alternatives, they take turns, and may miss the best pair."""
    hyp_words = closest_reading(hyp, closest_reading(ref, first_reading(hyp)))
    return closest_reading(ref, hyp_words), hyp_words
