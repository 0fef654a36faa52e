"""Text normalisation. Transcripts, LM text, the lexicon and scoring all use the same rules.

First the user's own rules, written "OLD -> NEW", replace characters and whole words, and marks and numbers are
rewritten. Then the text is split at spaces, and each field is recased and stripped of punctuation.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import build_settings, flatten, read_yaml_settings
from asrkit.core.upgrade import drop_later_text_rules, infer_text_rules
from asrkit.lang.symbols import EPSILON, SENTENCE_END, SENTENCE_START, UNKNOWN, is_disambiguation
from asrkit.lang.text import numbers
from asrkit.lang.text.scripts import (
    SUFFIX_JOINER,
    SUFFIX_SPACE,
    continues_word,
    is_transliteration,
    is_unspaced,
    remove_invisibles,
    separate_characters,
    split_at_all_punctuation,
    split_at_word_boundaries,
)

_Step = Callable[[str], str]
_ARROW = "->"
MARK = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
"""Such as [noise] or <laugh>."""
_APOSTROPHES = str.maketrans("’ʼ‘", "'''")
_CODE_POINT = re.compile(r"U\+([0-9A-Fa-f]{4,5}) ?")

_WORD_CHARACTER = r"[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff\u200c\u200d]"  # \w lacks combining marks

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

_DROPPED = (SENTENCE_START, SENTENCE_END, EPSILON)
_TURKISH = {"upper": str.maketrans("i", "İ"), "lower": str.maketrans("Iİ", "ıi"), "keep": {}}
_MOST_TURKISH_LETTERS = 60
_CACHED_FIELDS = 2**17


def _split_rule(rule: str) -> tuple[str, str]:
    """Return the two sides of a rule, without the spaces around them."""
    old, _, new = rule.partition(_ARROW)
    return old.strip(), new.strip()


def _characters(written: str) -> str:
    """Return one side of a character rule, in which a code point such as U+0020 names an invisible character."""
    named = _CODE_POINT.sub(lambda code: chr(int(code[1], 16)), written)
    return unicodedata.normalize("NFC", named)


def _is_respelling(rule: str) -> bool:
    """Return whether a substitution only expands one letter, such as a ligature. It then applies inside words too.

    >>> _is_respelling("ﬁ -> fi"), _is_respelling("ß -> ss"), _is_respelling("o -> oh")
    (True, True, False)
    """
    old, new = _split_rule(rule)
    if len(old) != 1 or not old.isalpha() or old.lower() == new.lower():
        return False
    spelt_out = unicodedata.normalize("NFKC", old).casefold()
    is_ligature = unicodedata.name(old, "").endswith(f"LIGATURE {new.upper()}")
    # Reformed Armenian spells its ligature out in another way than Unicode does.
    return is_ligature or spelt_out == new.casefold() or (old, new) == ("և", "եվ")


def _character_step(rules: Sequence[str]) -> _Step:
    """Return the step that replaces characters wherever they stand, except in marks.

    A rule also holds for the other case of its letters, unless that has a rule of its own.
    """
    table: dict[str, str] = {}
    for rule in rules:
        old, new = _split_rule(rule)
        table[_characters(old)] = _characters(new)
    for old, new in list(table.items()):
        for recase in (str.lower, str.upper, str.capitalize):
            # ß and ı have no capital of their own: SS and I are those of other letters.
            if recase(old).lower() == old.lower():
                table.setdefault(recase(old), recase(new))

    longest_first = sorted(table, key=len, reverse=True)
    pattern = re.compile("|".join([MARK.pattern, *map(re.escape, longest_first)]))
    return functools.partial(pattern.sub, lambda match: table.get(match[0], match[0]))


def _needs_boundary(character: str) -> bool:
    return character.isalnum() and not is_unspaced(character)


def _is_part_of_word(match: re.Match[str]) -> bool:
    """Return whether the match is only part of a word, by Unicode's word boundaries."""
    text = match.string
    start, end = match.span()
    if start > 0 and _needs_boundary(text[start]) and continues_word(text, start - 1):
        return True
    return _needs_boundary(text[end - 1]) and continues_word(text, end)


def _whole_words(old: str) -> str:
    """Return a pattern, with one group, for a word or phrase that is not part of a longer word."""
    words = old.translate(_APOSTROPHES).split()
    pattern = "(" + r"\s+".join(map(re.escape, words)) + ")"
    if _needs_boundary(old[0]):
        pattern = rf"(?<!{_WORD_CHARACTER})(?<!\w')" + pattern
    if _needs_boundary(old[-1]):
        pattern += f"(?!'?{_WORD_CHARACTER})"
    return pattern


def _substitution_step(rules: Sequence[tuple[str, str]], unicode_boundaries: bool) -> _Step:
    """Return the step that replaces words and phrases in any case, in a text with plain apostrophes.

    The longest rule that matches wins, and a rule's output is not replaced again.
    """
    longest_first = sorted(rules, key=lambda rule: -len(rule[0]))
    pattern = re.compile("|".join(_whole_words(old) for old, _ in longest_first), re.IGNORECASE)

    def replace(match: re.Match[str]) -> str:
        if unicode_boundaries and _is_part_of_word(match):
            return match[0]
        _, new = longest_first[(match.lastindex or 1) - 1]
        return f" {new} "

    return functools.partial(pattern.sub, replace)


@dataclass(frozen=True, repr=False)
class Normalizer:
    """Turns a line of text into words. docs/language.md describes each rule.

    A rule that a file leaves out gets its default, so the defaults must never change. `suited_to` chooses the rules
    for a new folder.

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
        """Stored fingerprints include this string, so it must not change for rules that a release could store."""
        rules = drop_later_text_rules(dataclasses.asdict(self))
        return f"Normalizer({', '.join(f'{name}={value!r}' for name, value in rules.items())})"

    @classmethod
    def load(cls, path: Path) -> Normalizer:
        """Return the rules in a normalization.yaml."""
        given = read_yaml_settings(path)
        for name in ("characters", "substitutions"):
            if name in given and isinstance(given[name].value, str):
                given[name] = given[name]._replace(value=[given[name].value])
        normalizer = build_settings(cls, given)

        for name in ("characters", "substitutions"):
            for rule in getattr(normalizer, name):
                old, _ = _split_rule(rule)
                if _ARROW not in rule or not old:
                    raise AsrkitError(
                        f'{given[name].place}: cannot read "{rule}". Write each of the {name} as: "OLD -> NEW"'
                    )
        if "language" in given:
            numbers.check_language(normalizer.language, f"{given['language'].place}: ")
        return dataclasses.replace(normalizer, **infer_text_rules(path, given))

    @classmethod
    def suited_to(cls, texts: Iterable[str]) -> Normalizer:
        """Return rules that suit a corpus's script, case and language."""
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
        return [word for field in self.substitute(text).split() for word in words_of(field)]

    def substitute(self, text: str) -> str:
        """Return the text after the rules that may span several words: replacements, marks and numbers."""
        for step in _steps(self):
            text = step(text)
        return text

    def recase(self, word: str) -> str:
        """Return the word in the rules' case and in Unicode's composed form."""
        if self.turkish:
            word = _to_nfc(word).translate(_TURKISH[self.case])
        if self.case == "upper":
            word = word.upper()
        elif self.case == "lower":
            word = word.lower()
        return _to_nfc(word)

    def _replace_mark(self, mark: re.Match[str]) -> str:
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
        text = self.recase(remove_invisibles(field))
        if MARK.fullmatch(text):
            return tuple(text.split())

        if self.punctuation == "strip":
            strip = (
                split_at_word_boundaries if self.word_boundaries == "unicode" else split_at_all_punctuation
            )
            words = strip(text.translate(_APOSTROPHES), self._split, self.apostrophes == "keep")
        else:
            words = self._split(text)
        if self.digits == "unknown":
            words = [UNKNOWN if any(map(str.isdigit, word)) else word for word in words]
        return tuple(words)

    def _split(self, text: str) -> list[str]:
        """Split at spaces, after applying the rules `apostrophes` and `unspaced`."""
        if self.punctuation == "strip" and self.apostrophes in ("remove", "split"):
            text = text.replace("'", "" if self.apostrophes == "remove" else " ")
        if self.unspaced == "split":
            text = separate_characters(text)
        return text.split()


def _to_nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _straighten_apostrophes(text: str) -> str:
    return text.translate(_APOSTROPHES)


@functools.cache
def _cached_words_of(normalizer: Normalizer) -> Callable[[str], tuple[str, ...]]:
    return functools.lru_cache(maxsize=_CACHED_FIELDS)(normalizer._words_of)


@functools.cache
def _steps(normalizer: Normalizer) -> list[_Step]:
    """Return the steps that are applied to a whole text, before it is split at spaces."""
    steps: list[_Step] = []
    by_unicode = normalizer.word_boundaries == "unicode"
    character_rules = list(normalizer.characters)
    word_rules = []
    for rule in normalizer.substitutions:
        if by_unicode and _is_respelling(rule):
            character_rules.append(rule)
        else:
            word_rules.append(_split_rule(rule))

    if by_unicode:
        steps.append(functools.partial(SUFFIX_SPACE.sub, SUFFIX_JOINER))
    if character_rules or (by_unicode and word_rules):
        steps.append(_to_nfc)
    if character_rules:
        replace_characters = _character_step(character_rules)
        steps.append(replace_characters)
        # Substitutions run after the character rules, so their own words pass through those rules too.
        respelt = [(replace_characters(old).strip(), new) for old, new in word_rules]
        word_rules = [(old, replace_characters(new)) for old, new in respelt if old]
    if word_rules:
        steps.append(_straighten_apostrophes)
        steps.append(_substitution_step(word_rules, by_unicode))
    if normalizer.marks != "keep":
        steps.append(functools.partial(MARK.sub, normalizer._replace_mark))
    if normalizer.digits == "spell":
        mark_or_number = re.compile(f"{MARK.pattern}|{numbers.WRITTEN_NUMBER}")
        steps.append(functools.partial(mark_or_number.sub, normalizer._spell_number))
    return steps
