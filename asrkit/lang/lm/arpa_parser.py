"""The compiled parser of an ARPA file's ordinary lines. It stops at any other line, which Python then reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.compute.kernels import inline, kernel

_TAB, _NEWLINE, _SPACE, _MINUS, _POINT, _ZERO, _NINE, _E = b"\t\n -.09e"
_FNV_PRIME = 16777619
_POWERS_OF_TEN = 10.0 ** np.arange(64)
HIGHEST_LOG_PROB = 1e-3
"""Some toolkits round a probability of one to slightly more."""


class WordTable(NamedTuple):
    """A hash table from a word's bytes to its id."""

    text: np.ndarray
    """All words end to end, in UTF-8."""
    first_byte: np.ndarray
    word_id: np.ndarray
    slots: np.ndarray
    """The index of the word in each slot, or -1. A word lies at or after the slot of its hash."""

    @classmethod
    def build(cls, ids: Mapping[str, int]) -> WordTable:
        encoded = [word.encode() for word in ids]
        text = np.frombuffer(b"".join(encoded), np.uint8)
        first_byte = np.cumsum([0, *map(len, encoded)])
        slots = np.full(2 ** (len(ids).bit_length() + 1), -1, np.int32)
        _fill_slots(text, first_byte, slots)
        return cls(text, first_byte, np.array(list(ids.values()), np.int32), slots)


@inline
def _hash(text: Any, start: int, stop: int) -> int:
    value = 1
    for at in range(start, stop):
        value = ((value ^ int(text[at])) * _FNV_PRIME) & 0xFFFFFFFF
    return value ^ (value >> 15)


@kernel
def _fill_slots(text: Any, first_byte: Any, slots: Any) -> None:
    mask = len(slots) - 1
    for index in range(len(first_byte) - 1):
        slot = _hash(text, first_byte[index], first_byte[index + 1]) & mask
        while slots[slot] >= 0:
            slot = (slot + 1) & mask
        slots[slot] = index


@inline
def _word_id(text: Any, start: int, stop: int, table: Any) -> int:
    """Return the id of the word `text[start:stop]`, or -1."""
    mask = len(table.slots) - 1
    slot = _hash(text, start, stop) & mask
    while table.slots[slot] >= 0:
        index = table.slots[slot]
        first = table.first_byte[index]
        if table.first_byte[index + 1] - first == stop - start:
            same = 0
            while same < stop - start and table.text[first + same] == text[start + same]:
                same += 1
            if same == stop - start:
                return table.word_id[index]
        slot = (slot + 1) & mask
    return -1


@inline
def _next_field(text: Any, at: int) -> tuple[int, int]:
    """Return where the next field starts and stops. At the end of the line it is empty."""
    while text[at] == _SPACE or text[at] == _TAB:
        at += 1
    start = at
    while text[at] != _SPACE and text[at] != _TAB and text[at] != _NEWLINE:
        at += 1
    return start, at


@inline
def _digits(text: Any, at: int, value: float) -> tuple[float, int]:
    """Return `value` with the digits from `at` appended, and where they stop."""
    while _ZERO <= text[at] <= _NINE:
        value = 10 * value + (text[at] - _ZERO)
        at += 1
    return value, at


@inline
def _number(text: Any, start: int, stop: int) -> float:
    """Return the value of a field such as -1.25 or 3e-05, or NaN for any other."""
    first_digit = start + 1 if text[start] == _MINUS else start
    value, at = _digits(text, first_digit, 0.0)
    if at == first_digit:
        return np.nan
    decimals = 0.0
    if text[at] == _POINT:
        point = at
        value, at = _digits(text, point + 1, value)
        decimals = at - point - 1
    if text[at] == _E and text[at + 1] == _MINUS and at + 2 < stop:
        exponent, at = _digits(text, at + 2, 0.0)
        decimals += exponent
    if at != stop or decimals >= len(_POWERS_OF_TEN) or value == np.inf:
        return np.nan
    value /= _POWERS_OF_TEN[int(decimals)]
    return -value if first_digit > start else value


@kernel
def parse_lines(text: Any, first_byte: Any, first_line: int, table: Any, words: Any, values: Any) -> int:
    """Parse lines from `first_line` on, and return the index of the first that is not an ordinary n-gram.

    Args:
        text: the lines in UTF-8, each with its newline.
        first_byte: [lines], where each line starts.
        words: [lines, length], which receives the ids of the words.
        values: [lines, 2], which receives the log probability and the back-off weight.
    """
    for line in range(first_line, len(words)):
        start, stop = _next_field(text, first_byte[line])
        log_prob = _number(text, start, stop)
        if not log_prob < HIGHEST_LOG_PROB:
            return line

        for column in range(words.shape[1]):
            start, stop = _next_field(text, stop)
            words[line, column] = _word_id(text, start, stop, table)
            if words[line, column] < 0:
                return line

        start, stop = _next_field(text, stop)
        backoff = _number(text, start, stop) if start < stop else 0.0
        start, stop = _next_field(text, stop)
        if np.isnan(backoff) or start < stop:
            return line
        values[line, 0] = log_prob
        values[line, 1] = backoff
    return len(words)
