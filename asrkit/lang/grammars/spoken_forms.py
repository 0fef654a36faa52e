"""Turning a phrase as people type it, with numbers, signs or a pronunciation, into words with spellings."""

from __future__ import annotations

import functools
import itertools

import numpy as np
import regex

from asrkit.core.errors import AsrkitError, some
from asrkit.lang.grammars.grammar import GrammarWord
from asrkit.lang.lexicon.entries import Spelling
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.symbols import WORD_START
from asrkit.lang.text.numbers import guess_language, spoken_readings

_SIGN = regex.compile(r"(?![®™©])[\p{Sm}\p{Sc}\p{So}&%@#*{}\[\]\\]")
"""A sign that is spoken, unlike punctuation, so that normalisation must not drop it."""
_MOST_SPELLINGS = 8
_MOST_READINGS = 32


def _is_spoken(field: str) -> bool:
    return any(map(str.isalnum, field)) or bool(_SIGN.search(field))


@functools.lru_cache(maxsize=1)
def _language(tokenizer: Tokenizer) -> str | None:
    """Return the language to read numbers in: by the model's text rules or lexicon, or English for ASCII tokens."""
    if tokenizer.normalizer.digits == "spell":
        return tokenizer.normalizer.language
    is_ascii = all(token.lstrip(WORD_START).isascii() for token in tokenizer.tokens)
    return guess_language([word.lower() for word in tokenizer.lexicon]) or ("en" if is_ascii else None)


def _spell_words(text: str, tokenizer: Tokenizer) -> list[GrammarWord]:
    """Return the words of a text; none if one cannot be spelt, or if a sign would be lost."""
    words = tokenizer.normalizer(text)
    lost_signs = set(_SIGN.findall(tokenizer.normalizer.substitute(text))) - set("".join(words))
    spellings = [tuple(tokenizer.tokenize_leniently(word)) for word in words]
    if lost_signs or not all(spellings):
        return []
    return list(map(GrammarWord, words, spellings, [text, *[""] * len(words)]))


def _concatenate_spellings(words: list[GrammarWord]) -> list[Spelling]:
    variants = itertools.product(*(word.spellings for word in words))
    return [sum(variant, ()) for variant in itertools.islice(variants, _MOST_SPELLINGS)]


def _loses_readings(field: str, tokenizer: Tokenizer) -> bool:
    """Return whether normalising and tokenizing would keep only one of a field's readings.

    That happens to a number under `digits: spell`, and to a word such as node.js, which would lose its dot.
    """
    if tokenizer.normalizer.digits == "spell" and any(map(str.isdecimal, field)):
        return True
    return any("." in word and not tokenizer(word) for word in tokenizer.normalizer(field))


def _spell_field(field: str, tokenizer: Tokenizer, place: str, advice: str) -> list[GrammarWord]:
    """Return a field's words. One with numbers or signs becomes one word, with the spellings of all its readings."""
    if not _loses_readings(field, tokenizer) and (words := _spell_words(field, tokenizer)):
        return words
    language = None if field.isalpha() else _language(tokenizer)
    readings = spoken_readings(field, language)[:_MOST_READINGS] if language else [field]
    spelt = filter(None, (_spell_words(reading, tokenizer) for reading in readings))
    if spellings := dict.fromkeys(spelling for words in spelt for spelling in _concatenate_spellings(words)):
        return [GrammarWord(field, tuple(spellings), field)]
    if not tokenizer.by_pieces and tokenizer.g2p_path is None:
        cause = "is not in the lexicon, and the model has no G2P"
    else:
        cause = "has a digit, sign or letter that the model cannot spell"
    raise AsrkitError(f'{place}: "{field}" {cause}. {advice}')


def spoken_words(text: str, tokenizer: Tokenizer, place: str, advice: str) -> list[GrammarWord]:
    """Return the words of a text, or raise an error that ends with `advice`. Lone punctuation is skipped."""
    fields = [field for field in text.split() if _is_spoken(field)]
    if not fields:
        raise AsrkitError(f'{place}: "{text}" has no word. Write one, or delete it.')
    return [word for field in fields for word in _spell_field(field, tokenizer, place, advice)]


def _phones(text: str, tokenizer: Tokenizer, place: str) -> Spelling:
    """Return the phones that a text lists. Case is ignored, and so is stress if the model has none."""
    if tokenizer.by_pieces:
        raise AsrkitError(f"{place}: the model has letters, not phones. Write what the phrase sounds like.")
    phones = []
    for name in text.split():
        forms = (name, name.upper(), name.rstrip("012"), name.upper().rstrip("012"))
        phone = next((form for form in forms if form in tokenizer.ids), None)
        if phone is None:
            raise AsrkitError(f'{place}: the model has no phone "{name}". Use {some(tokenizer.ids, 80)}.')
        phones.append(phone)
    return tuple(phones)


def respelt_words(written: str, sound: str, tokenizer: Tokenizer, place: str) -> list[GrammarWord]:
    """Return the words of `written`, pronounced as `sound`, which is other words or phones between slashes."""
    fields = written.split()
    if sound.startswith("/"):
        return _divide_spellings(fields, [_phones(sound.strip("/"), tokenizer, place)], place)
    advice = "Write the sound in plain words."
    sounds = [field for field in sound.split() if _is_spoken(field)]
    if len(sounds) == len(fields):
        parts = [([field], own) for field, own in zip(fields, sounds)]
    else:
        parts = [(fields, sound)]
    words = []
    for own_fields, own_sound in parts:
        spellings = _concatenate_spellings(spoken_words(own_sound, tokenizer, place, advice))
        words += _divide_spellings(own_fields, spellings, place)
    return words


def _divide_spellings(fields: list[str], spellings: list[Spelling], place: str) -> list[GrammarWord]:
    """Divide the spellings of a whole phrase among its words, in proportion to their lengths and one token at least."""
    if min(map(len, spellings)) < len(fields):
        raise AsrkitError(f"{place}: the sound after = is too short for the phrase. Write all of it.")
    shares = np.cumsum([0, *map(len, fields)]) / sum(map(len, fields))
    parts = []
    for spelling in spellings:
        cuts = np.arange(len(shares)) + np.round(shares * (len(spelling) - len(fields))).astype(int)
        parts.append([spelling[first:last] for first, last in itertools.pairwise(cuts)])
    return [GrammarWord(field, tuple(dict.fromkeys(own)), field) for field, own in zip(fields, zip(*parts))]
