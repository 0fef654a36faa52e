"""The user's own rules, "OLD -> NEW": those for characters, and substitutions of whole words and phrases."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from asrkit.lang.text.scripts import is_unspaced
from asrkit.lang.text.word_boundaries import continues_word

ARROW = "->"
MARK = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
"""Such as [noise] or <laugh>."""
APOSTROPHES = str.maketrans("’ʼ‘", "'''")
_CODE_POINT = re.compile(r"U\+([0-9A-Fa-f]{4,5}) ?")

_WORD_CHARACTER = r"[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff\u200c\u200d]"  # \w lacks combining marks


class Replacement(NamedTuple):
    """One pass over a text."""

    pattern: re.Pattern[str]
    replace: Callable[[re.Match[str]], str]
    """From a match to its new text."""

    def apply(self, text: str) -> str:
        return self.pattern.sub(self.replace, text)


def split_rule(rule: str) -> tuple[str, str]:
    """Return the two sides of a rule, without the spaces around them."""
    old, _, new = rule.partition(ARROW)
    return old.strip(), new.strip()


def _characters(written: str) -> str:
    """Return one side of a rule for characters, in which U+0020 or the like names one that does not show."""
    named = _CODE_POINT.sub(lambda code: chr(int(code[1], 16)), written)
    return unicodedata.normalize("NFC", named)


def is_respelling(rule: str) -> bool:
    """Return whether a rule only spells out one letter, such as a ligature, which is no word.

    >>> is_respelling("ﬁ -> fi"), is_respelling("ß -> ss"), is_respelling("o -> oh")
    (True, True, False)
    """
    old, new = split_rule(rule)
    if len(old) != 1 or not old.isalpha() or old.lower() == new.lower():
        return False
    spelt_out = unicodedata.normalize("NFKC", old).casefold()
    is_ligature = unicodedata.name(old, "").endswith(f"LIGATURE {new.upper()}")
    # Reformed Armenian spells its ligature out in another way than Unicode does.
    return is_ligature or spelt_out == new.casefold() or (old, new) == ("և", "եվ")


def character_replacement(rules: Sequence[str]) -> Replacement:
    """Return the pass that replaces characters wherever they stand, except in marks.

    A rule also holds for the other case of its letters, unless that has a rule of its own.
    """
    table: dict[str, str] = {}
    for rule in rules:
        old, new = split_rule(rule)
        table[_characters(old)] = _characters(new)
    for old, new in list(table.items()):
        for recase in (str.lower, str.upper, str.capitalize):
            # ß and ı have no capital of their own: SS and I are those of other letters.
            if recase(old).lower() == old.lower():
                table.setdefault(recase(old), recase(new))

    longest_first = sorted(table, key=len, reverse=True)
    pattern = re.compile("|".join([MARK.pattern, *map(re.escape, longest_first)]))
    return Replacement(pattern, lambda match: table.get(match[0], match[0]))


def _needs_boundary(character: str) -> bool:
    return character.isalnum() and not is_unspaced(character)


def _is_part_of_word(match: re.Match[str]) -> bool:
    """Return whether, by Unicode's boundaries, a word goes on before or after the match."""
    text = match.string
    start, end = match.span()
    if start > 0 and _needs_boundary(text[start]) and continues_word(text, start - 1):
        return True
    return _needs_boundary(text[end - 1]) and continues_word(text, end)


def _whole_words(old: str) -> str:
    """Return a pattern, with one group, for a word or phrase that is not part of a longer word."""
    words = old.translate(APOSTROPHES).split()
    pattern = "(" + r"\s+".join(map(re.escape, words)) + ")"
    if _needs_boundary(old[0]):
        pattern = rf"(?<!{_WORD_CHARACTER})(?<!\w')" + pattern
    if _needs_boundary(old[-1]):
        pattern += f"(?!'?{_WORD_CHARACTER})"
    return pattern


def word_replacement(rules: Sequence[tuple[str, str]], unicode_boundaries: bool) -> Replacement:
    """Return the pass that replaces words and phrases in any case, in a text with plain apostrophes.

    The longest rule that fits wins, and what a rule wrote is not replaced again.
    """
    longest_first = sorted(rules, key=lambda rule: -len(rule[0]))
    pattern = re.compile("|".join(_whole_words(old) for old, _ in longest_first), re.IGNORECASE)

    def replace(match: re.Match[str]) -> str:
        if unicode_boundaries and _is_part_of_word(match):
            return match[0]
        _, new = longest_first[(match.lastindex or 1) - 1]
        return f" {new} "

    return Replacement(pattern, replace)
