"""Upgrades of stored text rules, decoding graphs and labelled folders."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from asrkit.core.outputs import RECORD
from asrkit.core.textfile import read_text

_FIRST_RULES_TITLE = "# How text is normalised in transcripts, LM text, the lexicon and scoring."
_FIRST_RULES = {
    "case",
    "punctuation",
    "substitutions",
    "marks",
    "turkish",
    "apostrophes",
    "digits",
    "unspaced",
}
_LATER_RULES = {"characters": (), "word_boundaries": "punctuation", "language": "en"}
"""The text rules that the first release lacked, with the values that reproduce its behaviour."""


def implied_text_rules(path: Path, given: Collection[str]) -> dict[str, Any]:
    """Return the rules that a normalization.yaml means without naming them. `given` are those that it names.

    The first release split words at all punctuation. Its files have its title line, or name all of its rules.
    """
    if "word_boundaries" not in given and (
        _FIRST_RULES.issubset(given) or _FIRST_RULES_TITLE in read_text(path)
    ):
        return {"word_boundaries": "punctuation"}
    return {}


def fingerprinted_text_rules(rules: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text rules that stored fingerprints cover: a later rule counts only where it changes something."""
    return {name: value for name, value in rules.items() if (name, value) not in _LATER_RULES.items()}


def upgrade_graph_arrays(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arrays of a decoding graph's file. The first release's graphs had no pieces among their words."""
    return {"first_piece": 0, **stored}


def is_unrecorded_labelling_output(log: Path) -> bool:
    """Return whether `segment` or `label` wrote this left-out.log, in a release that kept no record of its files."""
    if (log.parent / RECORD).exists() or not log.is_file():
        return False
    return re.match(rb"kept [\d,]+ utterances: ", log.read_bytes()) is not None
