"""The one text normalisation that transcripts, LM text, the lexicon and scoring all pass through."""

from __future__ import annotations

import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import build_settings, flatten, read_yaml_settings
from asrkit.lang.symbols import EPSILON, SENTENCE_END, SENTENCE_START, UNKNOWN, is_disambiguation
from asrkit.lang.text.scripts import characters_apart, is_unspaced, without_invisibles

RULES = "normalization.yaml"
_TEMPLATE = """\
# How text is normalised in transcripts, LM text, the lexicon and scoring.
# After a change, run prepare.sh again.

# First, whole words or phrases are replaced, whatever their case: ["Mr. -> mister", "& -> and", "uh ->"]
substitutions: {substitutions}
marks: {marks}  # such as [noise] and <laugh>: keep (as words), remove or unknown (<UNK>)
case: {case}  # upper, lower or keep
turkish: {turkish}  # true pairs I with ı and İ with i
punctuation: {punctuation}  # strip (it becomes a space) or keep
apostrophes: {apostrophes}  # when stripping: inside (keep those within words), keep, remove or split
digits: {digits}  # keep, or unknown: a word with a digit becomes <UNK>
unspaced: {unspaced}  # split makes each character of Chinese, Japanese or Thai a word; or keep"""

_MARK = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_APOSTROPHES = str.maketrans("’ʼ‘", "'''")
_TURKISH = {"upper": str.maketrans("i", "İ"), "lower": str.maketrans("Iİ", "ıi"), "keep": {}}
_ARROW = "->"


@dataclass(frozen=True)
class Normalizer:
    """Turns a line of text into words.

    >>> Normalizer()("<s> “Well—it’s 'odd',” <unk> </s>")
    ['WELL', "IT'S", 'ODD', '<UNK>']
    >>> Normalizer("lower", marks="remove", substitutions=("Dr. -> doctor",))("DR. No [door slams]")
    ['doctor', 'no']
    """

    case: Literal["upper", "lower", "keep"] = "upper"
    punctuation: Literal["strip", "keep"] = "strip"
    substitutions: tuple[str, ...] = ()
    marks: Literal["keep", "remove", "unknown"] = "keep"
    turkish: bool = False
    apostrophes: Literal["inside", "keep", "remove", "split"] = "inside"
    digits: Literal["keep", "unknown"] = "keep"
    unspaced: Literal["keep", "split"] = "keep"

    @classmethod
    def load(cls, path: Path) -> Normalizer:
        given = read_yaml_settings(path)
        if (rules := given.get("substitutions")) and isinstance(rules.value, str):
            given["substitutions"] = rules._replace(value=[rules.value])
        normalizer = build_settings(cls, given)
        for rule in normalizer.substitutions:
            if _ARROW not in rule or not rule.partition(_ARROW)[0].strip():
                raise AsrkitError(
                    f'{given["substitutions"].place}: cannot read "{rule}". Write each substitution as: "OLD -> NEW"'
                )
        return normalizer

    @classmethod
    def suited_to(cls, texts: Iterable[str]) -> Normalizer:
        """Return rules for a corpus's script and habits."""
        counts = Counter(letter for text in texts for letter in _MARK.sub("", text) if letter.isalpha())

        def share(test: Callable[[str], bool]) -> float:
            return sum(count for letter, count in counts.items() if test(letter)) / max(1, counts.total())

        return cls(
            "upper" if share(str.isupper) > share(str.islower) else "lower",
            marks="remove",
            turkish=share("ıİ".__contains__) > 0.005,
            unspaced="split" if share(is_unspaced) > 0.1 else "keep",
        )

    def save(self, path: Path) -> None:
        values = {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in flatten(self).items()
        }
        write_lines(path, [_TEMPLATE.format(**values)])

    def __call__(self, text: str) -> list[str]:
        words_of = _cached(self)
        return [word for field in self.substituted(text).split() for word in words_of(field)]

    def substituted(self, text: str) -> str:
        """Return the text after the rules that may span several words."""
        text = _substituter(self)(text) if self.substitutions else text
        return text if self.marks == "keep" else _MARK.sub(self._unmarked, text)

    def recase(self, word: str) -> str:
        word = unicodedata.normalize("NFC", word).translate(_TURKISH[self.case]) if self.turkish else word
        cased = word.upper() if self.case == "upper" else word.lower() if self.case == "lower" else word
        return unicodedata.normalize("NFC", cased)

    def _unmarked(self, mark: re.Match[str]) -> str:
        if mark[0].lower() in (SENTENCE_START, SENTENCE_END, EPSILON, UNKNOWN.lower()):
            return f" {mark[0]} "
        return " " if self.marks == "remove" else f" {UNKNOWN} "

    def _words_of(self, field: str) -> tuple[str, ...]:
        if field.lower() in (SENTENCE_START, SENTENCE_END, EPSILON):
            return ()
        if field.upper() == UNKNOWN or is_disambiguation(field):
            return (UNKNOWN,)
        text = self.recase(without_invisibles(field))
        if _MARK.fullmatch(text):
            return tuple(text.split())
        if self.punctuation == "strip":
            text = text.translate(_APOSTROPHES)
            text = "".join(" " if c != "'" and unicodedata.category(c)[0] in "PS" else c for c in text)
            text = text.replace("'", {"remove": "", "split": " "}.get(self.apostrophes, "'"))
        words = (characters_apart(text) if self.unspaced == "split" else text).split()
        if self.punctuation == "strip":
            words = [
                w if self.apostrophes == "keep" else w.strip("'") for w in words if w.strip("'\u200c\u200d")
            ]
        return tuple(UNKNOWN if self.digits == "unknown" and any(map(str.isdigit, w)) else w for w in words)


@functools.cache
def _cached(normalizer: Normalizer) -> Callable[[str], tuple[str, ...]]:
    return functools.lru_cache(maxsize=2**17)(normalizer._words_of)


@functools.cache
def _substituter(normalizer: Normalizer) -> Callable[[str], str]:
    """The longest rule that fits wins, and what a rule wrote is not replaced again."""
    rules = sorted(
        (rule.partition(_ARROW)[::2] for rule in normalizer.substitutions), key=lambda r: -len(r[0].strip())
    )
    inner = r"[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff\u200c\u200d]"  # \w lacks the combining marks

    def pattern(old: str) -> str:
        before, after = (c.isalnum() and not is_unspaced(c) for c in (old[0], old[-1]))
        words = r"\s+".join(map(re.escape, old.translate(_APOSTROPHES).split()))
        return rf"(?<!{inner})(?<!\w')" * before + f"({words})" + rf"(?!'?{inner})" * after

    search = re.compile("|".join(pattern(old.strip()) for old, _ in rules), re.IGNORECASE)
    return lambda text: search.sub(
        lambda m: f" {rules[(m.lastindex or 1) - 1][1]} ", text.translate(_APOSTROPHES)
    )
