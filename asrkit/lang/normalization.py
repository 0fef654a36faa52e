"""The one text normalisation that transcripts, LM text, the lexicon and scoring all pass through."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from asrkit.core.atomic import write_lines
from asrkit.core.settings import build_settings, read_yaml_settings
from asrkit.lang.symbols import EPSILON, SENTENCE_END, SENTENCE_START, UNKNOWN, is_disambiguation

RULES = "normalization.yaml"
_TEMPLATE = """\
# How text is normalised in transcripts, LM text, the lexicon and scoring.
# After a change, run prepare.sh again.
case: {case}  # upper, lower or keep
punctuation: {punctuation}  # strip or keep; apostrophes inside words, and marks like [NOISE], always stay"""

_MARK = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_APOSTROPHES = str.maketrans("’ʼ‘", "'''")


@dataclass(frozen=True)
class Normalizer:
    """Turns a line of text into words.

    >>> Normalizer()("<s> “Well—it’s 'odd',” <unk> </s>")
    ['WELL', "IT'S", 'ODD', '<UNK>']
    """

    case: Literal["upper", "lower", "keep"] = "upper"
    punctuation: Literal["strip", "keep"] = "strip"

    @classmethod
    def load(cls, path: Path) -> Normalizer:
        return build_settings(cls, read_yaml_settings(path))

    def save(self, path: Path) -> None:
        write_lines(path, [_TEMPLATE.format(case=self.case, punctuation=self.punctuation)])

    def __call__(self, text: str) -> list[str]:
        words_of = _cached(self)
        return [word for field in text.split() for word in words_of(field)]

    def recase(self, word: str) -> str:
        cased = word.upper() if self.case == "upper" else word.lower() if self.case == "lower" else word
        return unicodedata.normalize("NFC", cased)

    def _words_of(self, field: str) -> tuple[str, ...]:
        if field.lower() in (SENTENCE_START, SENTENCE_END, EPSILON):
            return ()
        if field.upper() == UNKNOWN or is_disambiguation(field):
            return (UNKNOWN,)
        word = self.recase(field)
        if self.punctuation == "keep" or _MARK.fullmatch(word):
            return (word,)
        spaced = "".join(
            " " if c != "'" and unicodedata.category(c)[0] in "PS" else c
            for c in word.translate(_APOSTROPHES)
        )
        return tuple(stripped for part in spaced.split() if (stripped := part.strip("'")))


@functools.cache
def _cached(normalizer: Normalizer) -> Callable[[str], tuple[str, ...]]:
    return functools.lru_cache(maxsize=2**19)(normalizer._words_of)
