"""The one text normalisation that transcripts, LM text, the lexicon and scoring all pass through."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import build_settings, flatten, read_yaml_settings
from asrkit.core.textfile import read_text
from asrkit.lang.symbols import EPSILON, SENTENCE_END, SENTENCE_START, UNKNOWN, is_disambiguation
from asrkit.lang.text import numbers, replacements, word_boundaries
from asrkit.lang.text.replacements import APOSTROPHES, ARROW, MARK, Replacement
from asrkit.lang.text.scripts import characters_apart, is_transliteration, is_unspaced, without_invisibles
from asrkit.lang.text.written_words import TextSpan, TracedText

RULES = "normalization.yaml"
_TEMPLATE = """\
# The rules for the text of transcripts, the LM, the lexicon and scoring.
# After a change, run prepare.sh again.

# First, characters are replaced, even inside words: ["ё -> е", "ﬁ -> fi", "_ -> U+0020"]
characters: {characters}
# Then whole words or phrases are replaced, whatever their case: ["Mr. -> mister", "& -> and", "uh ->"]
substitutions: {substitutions}
marks: {marks}  # such as [noise] and <laugh>: keep (as words), remove or unknown (<UNK>)
case: {case}  # upper, lower or keep
turkish: {turkish}  # true pairs I with ı and İ with i
punctuation: {punctuation}  # strip (it becomes a space) or keep
word_boundaries: {word_boundaries}  # when stripping: unicode (col·lecció and 3.5 are words) or punctuation
apostrophes: {apostrophes}  # when stripping: inside (keep those within words), keep, remove or split
digits: {digits}  # spell (42 becomes forty two), keep, or unknown: a word with a digit becomes <UNK>
language: {language}  # in which digits are spelt
unspaced: {unspaced}  # split makes each character of Chinese, Japanese or Thai a word; or keep"""

_FIRST_RELEASE_TITLE = "# How text is normalised in transcripts, LM text, the lexicon and scoring."
_LATER_RULES = {"characters": (), "word_boundaries": "punctuation", "language": "en"}
"""The rules that the first release lacked, with the values that do what it did."""
_DROPPED = (SENTENCE_START, SENTENCE_END, EPSILON)
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
_TURKISH = {"upper": str.maketrans("i", "İ"), "lower": str.maketrans("Iİ", "ıi"), "keep": {}}
_MOST_TURKISH_LETTERS = 60
_CACHED_FIELDS = 2**17


@dataclass(frozen=True, repr=False)
class Normalizer:
    """Turns a line of text into words.

    The defaults are what a file means if it lacks a rule, and so never change. `suited_to` chooses for a new folder.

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
    digits: Literal["keep", "unknown", "spell"] = "keep"
    unspaced: Literal["keep", "split"] = "keep"
    characters: tuple[str, ...] = ()
    word_boundaries: Literal["unicode", "punctuation"] = "unicode"
    language: str = "en"

    def __repr__(self) -> str:
        """Stored fingerprints include this, so the first release's rules must read as they did there."""
        shown = []
        for name, value in dataclasses.asdict(self).items():
            if name not in _LATER_RULES or value != _LATER_RULES[name]:
                shown.append(f"{name}={value!r}")
        return f"Normalizer({', '.join(shown)})"

    @classmethod
    def load(cls, path: Path) -> Normalizer:
        """Return the rules in a file. One that the first release wrote keeps that release's word boundaries."""
        given = read_yaml_settings(path)
        for name in ("characters", "substitutions"):
            if name in given and isinstance(given[name].value, str):
                given[name] = given[name]._replace(value=[given[name].value])
        normalizer = build_settings(cls, given)

        for name in ("characters", "substitutions"):
            for rule in getattr(normalizer, name):
                old, _ = replacements.split_rule(rule)
                if ARROW not in rule or not old:
                    raise AsrkitError(
                        f'{given[name].place}: cannot read "{rule}". Write each of the {name} as: "OLD -> NEW"'
                    )
        if "language" in given:
            numbers.check_language(normalizer.language, f"{given['language'].place}: ")
        if _is_from_first_release(path, given):
            return dataclasses.replace(normalizer, word_boundaries="punctuation")
        return normalizer

    @classmethod
    def suited_to(cls, texts: Iterable[str]) -> Normalizer:
        """Return rules for a corpus's script and habits."""
        counts: Counter[str] = Counter()
        are_unspaced = []
        words: list[str] = []
        for text in texts:
            words += text.split()
            letters = list(filter(str.isalpha, MARK.sub("", text)))
            counts.update(letters)
            are_unspaced.append(2 * sum(map(is_unspaced, letters)) > len(letters))
        if is_transliteration(words):
            return cls(case="keep", punctuation="keep", marks="keep")
        language = numbers.guess_language([word.lower().strip(".,;:!?") for word in words])
        # A small Chinese corpus beside a large English one has few of the letters, and still needs splitting.
        has_unspaced_texts = sum(are_unspaced) > 0.01 * len(are_unspaced)

        def share(test: Callable[[str], bool]) -> float:
            matching = sum(count for letter, count in counts.items() if test(letter))
            return matching / max(1, counts.total())

        return cls(
            case="upper" if share(str.isupper) > share(str.islower) else "lower",
            marks="remove",
            turkish=share(lambda letter: letter in "ıİ") > 0.005,
            digits="spell" if language else "keep",
            language=language or cls.language,
            unspaced="split" if has_unspaced_texts or share(is_unspaced) > 0.1 else "keep",
        )

    @classmethod
    def for_letters(cls, letters: str) -> Normalizer:
        """Return the rules that give a model's own case, from the letters of its tokens.

        >>> Normalizer.for_letters("ABCÄß").case, Normalizer.for_letters("abcAB").case
        ('upper', 'keep')
        """
        upper = set(filter(str.isupper, letters))
        lower = set(filter(str.islower, letters))
        paired = [letter for letter in upper if letter.lower() in lower]
        if 6 * len(paired) >= len(upper | lower):
            return cls("keep")
        # A multilingual model has these letters too, and many more.
        is_turkish = len(upper | lower) < _MOST_TURKISH_LETTERS and ("ı" in lower or "İ" in upper)
        return cls("upper" if len(upper) > len(lower) else "lower", turkish=is_turkish)

    def save(self, path: Path) -> None:
        values = {}
        for name, value in flatten(self).items():
            values[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        write_lines(path, [_TEMPLATE.format(**values)])

    def __call__(self, text: str) -> list[str]:
        """Return the normalised words of a text."""
        words_of = _cached_words_of(self)
        return [word for field in self.substituted(text).split() for word in words_of(field)]

    def written_words(self, text: str) -> list[TextSpan]:
        """Return each word of a text as it is written, beside the normalised words that it became.

        Together they hold all of the text but its white space, and all of `self(text)`, in order.

        >>> rules = Normalizer(marks="remove", substitutions=("New York -> NYC",))
        >>> [(word.text, word.words) for word in rules.written_words("Well-known, [a cough] New York!")]
        [('Well-known,', ('WELL', 'KNOWN')), ('[a cough]', ()), ('New York!', ('NYC',))]
        """
        traced = TracedText(text, by_character=self.unspaced == "split")
        for step in _steps(self):
            if isinstance(step, Replacement):
                traced.replace(step)
            else:
                traced.transform(step)
        return traced.written_words(_cached_words_of(self))

    def substituted(self, text: str) -> str:
        """Return the text after the rules that may span several words."""
        for step in _steps(self):
            text = step.apply(text) if isinstance(step, Replacement) else step(text)
        return text

    def recase(self, word: str) -> str:
        """Return the word in the rules' case and in Unicode's composed form."""
        if self.turkish:
            word = _composed(word).translate(_TURKISH[self.case])
        if self.case == "upper":
            word = word.upper()
        elif self.case == "lower":
            word = word.lower()
        return _composed(word)

    def _unmarked(self, mark: re.Match[str]) -> str:
        if mark[0].lower() in (*_DROPPED, UNKNOWN.lower()):
            return f" {mark[0]} "
        return " " if self.marks == "remove" else f" {UNKNOWN} "

    def _spell_number(self, number: re.Match[str]) -> str:
        if MARK.fullmatch(number[0]):
            return number[0]
        return " " + re.sub("[-,]", " ", numbers.readings(number[0], self.language)[0]) + " "

    def _words_of(self, field: str) -> tuple[str, ...]:
        """Return the words of a run of text without spaces."""
        if field.lower() in _DROPPED:
            return ()
        if field.upper() == UNKNOWN or is_disambiguation(field):
            return (UNKNOWN,)
        text = self.recase(without_invisibles(field))
        if MARK.fullmatch(text):
            return tuple(text.split())

        if self.punctuation == "strip":
            text = self._without_punctuation(text)
        if self.unspaced == "split":
            text = characters_apart(text)
        words = text.split()
        if self.punctuation == "strip":
            words = [self._trimmed(word) for word in words if self._is_word(word)]
        if self.digits == "unknown":
            words = [UNKNOWN if any(map(str.isdigit, word)) else word for word in words]
        return tuple(words)

    def _without_punctuation(self, text: str) -> str:
        text = text.translate(APOSTROPHES)
        if self.word_boundaries == "unicode":
            text = word_boundaries.without_outer_punctuation(text)
        else:
            text = word_boundaries.without_any_punctuation(text)
        if self.apostrophes == "remove":
            return text.replace("'", "")
        if self.apostrophes == "split":
            return text.replace("'", " ")
        return text

    def _is_word(self, word: str) -> bool:
        if self.word_boundaries == "unicode" and word_boundaries.is_only_punctuation(word):
            return False
        return bool(word.strip("'" + _JOINERS))

    def _trimmed(self, word: str) -> str:
        if self.apostrophes == "keep":
            return word
        if self.word_boundaries == "unicode":
            return word_boundaries.without_outer_apostrophes(word)
        return word.strip("'")


def _is_from_first_release(path: Path, given: Collection[str]) -> bool:
    """Return whether a file has that release's title or all of its rules, and names no word boundaries."""
    if "word_boundaries" in given:
        return False
    first_rules = [field.name for field in dataclasses.fields(Normalizer) if field.name not in _LATER_RULES]
    return all(name in given for name in first_rules) or _FIRST_RELEASE_TITLE in read_text(path)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _with_plain_apostrophes(text: str) -> str:
    return text.translate(APOSTROPHES)


@functools.cache
def _cached_words_of(normalizer: Normalizer) -> Callable[[str], tuple[str, ...]]:
    return functools.lru_cache(maxsize=_CACHED_FIELDS)(normalizer._words_of)


@functools.cache
def _steps(normalizer: Normalizer) -> list[Replacement | Callable[[str], str]]:
    """Return what is done to a whole text before it is split at spaces."""
    steps: list[Replacement | Callable[[str], str]] = []
    by_unicode = normalizer.word_boundaries == "unicode"
    character_rules = list(normalizer.characters)
    word_rules = []
    for rule in normalizer.substitutions:
        if by_unicode and replacements.is_respelling(rule):
            character_rules.append(rule)
        else:
            word_rules.append(replacements.split_rule(rule))

    if by_unicode:
        steps.append(Replacement(word_boundaries.SUFFIX_SPACE, lambda _: word_boundaries.SUFFIX_JOINER))
    if character_rules or (by_unicode and word_rules):
        steps.append(_composed)
    if character_rules:
        characters = replacements.character_replacement(character_rules)
        steps.append(characters)
        # A substitution finds its words however their characters were written, unless none are left.
        respelt = [(characters.apply(old).strip(), new) for old, new in word_rules]
        word_rules = [(old, characters.apply(new)) for old, new in respelt if old]
    if word_rules:
        steps.append(_with_plain_apostrophes)
        steps.append(replacements.word_replacement(word_rules, by_unicode))
    if normalizer.marks != "keep":
        steps.append(Replacement(MARK, normalizer._unmarked))
    if normalizer.digits == "spell":
        mark_or_number = re.compile(f"{MARK.pattern}|{numbers.WRITTEN_NUMBER}")
        steps.append(Replacement(mark_or_number, normalizer._spell_number))
    return steps
