"""Symbols with a fixed meaning, and the `SYMBOL ID` tables that number all symbols."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_fields

BLANK = "<blk>"
EPSILON = "<eps>"
UNKNOWN = "<UNK>"
SENTENCE_START = "<s>"
SENTENCE_END = "</s>"
LM_MARKS = (SENTENCE_START, SENTENCE_END, UNKNOWN)
"""The symbols in an LM's vocabulary that are not words."""
BACKOFF = "#0"
SILENCE = "SIL"
SPOKEN_NOISE = "SPN"
WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"


def is_disambiguation(symbol: str) -> bool:
    return symbol[0] == "#" and re.fullmatch(r"#\d+", symbol) is not None


def write_symbols(path: Path, symbols: Sequence[str]) -> None:
    write_lines(path, (f"{symbol} {index}" for index, symbol in enumerate(symbols)))


def read_symbols(path: Path) -> list[str]:
    """Return the symbols in the order of their ids, which must run from 0 without a gap."""
    by_id: dict[int, str] = {}
    seen: set[str] = set()
    for number, fields in read_fields(path):
        if len(fields) != 2 or not fields[1].isdecimal():
            raise AsrkitError(
                f'{path}:{number}: cannot read "{" ".join(fields)}". Write each line as: SYMBOL ID'
            )
        if int(fields[1]) in by_id or fields[0] in seen:
            raise AsrkitError(
                f'{path}:{number}: "{fields[0]}" or the id {fields[1]} is used twice. Keep one.'
            )
        by_id[int(fields[1])] = fields[0]
        seen.add(fields[0])
    missing = [index for index in range(max(1, len(by_id))) if index not in by_id]
    if missing:
        raise AsrkitError(
            f"{path}: no symbol has the id {missing[0]}. Number the symbols from 0 without gaps."
        )
    return [by_id[index] for index in range(len(by_id))]
