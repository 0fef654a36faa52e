"""A text as people write it, taken apart into the words that are spoken and what stands between them."""

from __future__ import annotations

import functools
import logging
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from asrkit.core.errors import AsrkitError, some
from asrkit.decoding.alignment.forced import SpeltWord
from asrkit.lang import symbols
from asrkit.lang.lexicon.speller import Speller
from asrkit.lang.text.scripts import is_unspaced

_MARK = re.compile(r"<[^<>\s](?:[^<>\n]*[^<>\s])?>|\[[^\[\]\n]+\]|\{[^{}\n]+\}|【[^【】\n]+】|［[^［］\n]+］")
"""Such as [door slams] or <i>. What stands in round brackets is often spoken, and is no mark."""
_PIECE = re.compile(rf"{_MARK.pattern}|\s+|(?:(?!{_MARK.pattern})\S)+")
_JOINING_SIGN = re.compile(r"(?<=[^\W\d_])[._](?=[^\W\d_])")
"""Where a model cannot spell it, it parts words as a hyphen does: W.O.O.D. is said as four letters."""
_OPENING = ("Ps", "Pi")
"""Unicode's categories of opening brackets and quotes."""
_log = logging.getLogger(__name__)


@dataclass
class WrittenWord:
    """A word as it is written, with the unspoken text on either side."""

    text: str
    parts: list[SpeltWord]
    """The words that the model has for it: two for "twenty-four"."""
    before: str = ""
    after: str = ""


def spell_text(text: str, speller: Speller, place: str) -> list[WrittenWord]:
    """Return `written_words`, of which there must be one, and warn of those that the model cannot spell."""
    is_split = speller.normalizer.unspaced == "split"
    if not is_split and any(map(is_unspaced, text)) and not speller.lexicon:
        words = _written_characters(text, speller)
    else:
        words = written_words(text, speller)
    if not words:
        raise AsrkitError(f"{place}: the text has no words to align.")
    _report_unspelt(words, speller, place)
    return words


def _written_characters(text: str, speller: Speller) -> list[WrittenWord]:
    """Return a word for each unspaced character, for a model without a lexicon, which may not mark their starts."""
    words = written_words(text, replace(speller, normalizer=replace(speller.normalizer, unspaced="split")))
    for word in words:
        word.parts = [_with_optional_mark(part, speller) for part in word.parts]
    return words


def _with_optional_mark(part: SpeltWord, speller: Speller) -> SpeltWord:
    spellings = list(part.spellings)
    for first, *rest in part.spellings:
        unmarked = tuple(filter(None, [first.removeprefix(symbols.WORD_START), *rest]))
        if unmarked[0] in speller.ids and unmarked not in spellings:
            spellings.append(unmarked)
    return SpeltWord(part.text, spellings)


def written_words(text: str, speller: Speller, is_spoken: Callable[[str], bool] = bool) -> list[WrittenWord]:
    """Return the spoken words of `text`. Joined, with what stands around each, they are the text on one line."""
    parts_of = functools.cache(lambda piece: _spelt_parts(piece, speller) if is_spoken(piece) else [])
    words: list[WrittenWord] = []
    between = ""
    for piece in _pieces(unicodedata.normalize("NFC", text), speller):
        parts = parts_of(piece)
        if not parts:
            between += piece
            continue
        word = WrittenWord(piece, parts)
        if words:
            words[-1].after, word.before = _share_out(between)
        else:
            word.before = _one_line(between).lstrip()
        words.append(word)
        between = ""
    if words:
        words[-1].after = _one_line(between).rstrip()
    return words


def _pieces(text: str, speller: Speller) -> Iterator[str]:
    """Yield all of the text as marks, spaces and what lies between them."""
    for piece in _PIECE.findall(text):
        if speller.normalizer.unspaced == "split" and not _MARK.fullmatch(piece):
            yield from _characters_apart(piece)
        else:
            yield piece


def _characters_apart(field: str) -> list[str]:
    """Return a field cut around each character of an unspaced script. Punctuation stays with its word.

    >>> _characters_apart("我用PC，「好」。")
    ['我', '用', 'PC，', '「好」。']
    """
    pieces = [""]
    last_letter = ""
    for character in field:
        category = unicodedata.category(character)
        is_letter = category[0] in "LN"
        begins_word = is_letter or category in _OPENING
        is_wide = is_unspaced(character) if is_letter else unicodedata.east_asian_width(character) in "WF"
        if last_letter and begins_word and (is_unspaced(last_letter) or is_wide):
            pieces.append("")
            last_letter = ""
        pieces[-1] += character
        if is_letter:
            last_letter = character
    return pieces


def _spelt_parts(piece: str, speller: Speller) -> list[SpeltWord]:
    """Return the model's words for a piece of text: none if it is not spoken."""
    if _MARK.fullmatch(piece):
        if piece.upper() == symbols.UNKNOWN:
            return [SpeltWord(symbols.UNKNOWN, [])]
        # A mark is a sound only to a model that was trained with it as a word.
        mark = speller.normalizer.recase(piece)
        is_trained = speller.normalizer.marks == "keep" and mark in speller.lexicon and " " not in mark
        return [SpeltWord(mark, speller(mark))] if is_trained else []
    words: list[str] = []
    for word in speller.normalizer(piece):
        words += [word] if speller(word) else _JOINING_SIGN.split(word)
    parts = [SpeltWord(word, speller.leniently(word)) for word in words]
    return [part for part in parts if part.spellings or any(map(str.isalnum, part.text))]


def _one_line(text: str) -> str:
    return re.sub(r"\s+", " ", text)


def _share_out(between: str) -> tuple[str, str]:
    """Return the part of the text between two words that goes with the first, and the part for the second.

    The second gets what opens its line, and what touches or opens it.

    >>> _share_out(" [laughs]\\n- "), _share_out(" — <i>"), _share_out(" « ")
    ((' [laughs] ', '- '), (' — ', '<i>'), (' ', '« '))
    """
    split = len(between)
    if "\n" in between:
        split = between.rindex("\n") + 1
    elif " " in between:
        split = between.rindex(" ") + 1
    for index, character in enumerate(between[:split]):
        if (
            character not in "[{【［"
            and unicodedata.category(character) in _OPENING
            and not _MARK.search(between)
        ):
            split = index
            break
    return _one_line(between[:split]), _one_line(between[split:]).lstrip()


def _report_unspelt(words: list[WrittenWord], speller: Speller, place: str) -> None:
    unspelt = [word.text for word in words if not all(part.spellings for part in word.parts)]
    if not unspelt:
        return
    named = some(dict.fromkeys(unspelt))
    parts = [part for word in words for part in word.parts]
    has_letters = any(letter.isalpha() for text in unspelt for letter in text)
    if has_letters and not any(part.spellings for part in parts):
        how = "can be spelt in the model's letters" if speller.by_pieces else "is in the model's lexicon"
        raise AsrkitError(f"{place}: no word of the text {how}: {named}. Check its language.")
    _log.warning(f"{place}: the model cannot spell {named}; aligned as unknown speech")
