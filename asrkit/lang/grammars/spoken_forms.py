"""From a phrase as people type it to the words that a model can hear."""

from __future__ import annotations

import functools
import itertools

import numpy as np
import regex

from asrkit.core.errors import AsrkitError, some
from asrkit.lang.grammars.grammar import GrammarWord
from asrkit.lang.grammars.readings import spoken_readings
from asrkit.lang.lexicon.entries import Spelling
from asrkit.lang.lexicon.speller import Speller
from asrkit.lang.symbols import WORD_START
from asrkit.lang.text.numbers import guess_language

_SIGN = regex.compile(r"(?![®™©])[\p{Sm}\p{Sc}\p{So}&%@#*{}\[\]\\]")
"""A character that means something, unlike punctuation, so that normalisation must not drop it."""
_MOST_SPELLINGS = 8
_MOST_READINGS = 32


def _is_spoken(field: str) -> bool:
    return any(map(str.isalnum, field)) or bool(_SIGN.search(field))


@functools.lru_cache(maxsize=1)
def _language(speller: Speller) -> str | None:
    """Return the language of the model's numbers: by its rules or its lexicon, or English if its tokens are ASCII."""
    if speller.normalizer.digits == "spell":
        return speller.normalizer.language
    is_ascii = all(token.lstrip(WORD_START).isascii() for token in speller.tokens)
    return guess_language([word.lower() for word in speller.lexicon]) or ("en" if is_ascii else None)


def _spelt_words(text: str, speller: Speller) -> list[GrammarWord]:
    """Return the words of a text; none if one cannot be spelt, or if a sign would be lost."""
    words = speller.normalizer(text)
    lost_signs = set(_SIGN.findall(speller.normalizer.substituted(text))) - set("".join(words))
    spellings = [tuple(speller.leniently(word)) for word in words]
    if lost_signs or not all(spellings):
        return []
    return list(map(GrammarWord, words, spellings, [text, *[""] * len(words)]))


def _joined_spellings(words: list[GrammarWord]) -> list[Spelling]:
    variants = itertools.product(*(word.spellings for word in words))
    return [sum(variant, ()) for variant in itertools.islice(variants, _MOST_SPELLINGS)]


def _loses_readings(field: str, speller: Speller) -> bool:
    """Return whether spelling keeps only one way to say a field: a number's likeliest, or that without its dot."""
    if speller.normalizer.digits == "spell" and any(map(str.isdecimal, field)):
        return True
    return any("." in word and not speller(word) for word in speller.normalizer(field))


def _spelt_field(field: str, speller: Speller, place: str, way_out: str) -> list[GrammarWord]:
    """Return a field's words. One with numbers or signs becomes one word, with the spellings of all its readings."""
    if not _loses_readings(field, speller) and (words := _spelt_words(field, speller)):
        return words
    language = None if field.isalpha() else _language(speller)
    readings = spoken_readings(field, language)[:_MOST_READINGS] if language else [field]
    spelt = filter(None, (_spelt_words(reading, speller) for reading in readings))
    if spellings := dict.fromkeys(spelling for words in spelt for spelling in _joined_spellings(words)):
        return [GrammarWord(field, tuple(spellings), field)]
    if not speller.by_pieces and speller.g2p_path is None:
        cause = "is not in the lexicon, and the model has no G2P"
    else:
        cause = "has a digit, sign or letter that the model cannot spell"
    raise AsrkitError(f'{place}: "{field}" {cause}. {way_out}')


def spoken_words(text: str, speller: Speller, place: str, way_out: str) -> list[GrammarWord]:
    """Return the words of a text, of which there must be one. Punctuation that stands alone is not spoken."""
    fields = [field for field in text.split() if _is_spoken(field)]
    if not fields:
        raise AsrkitError(f'{place}: "{text}" has no word. Write one, or delete it.')
    return [word for field in fields for word in _spelt_field(field, speller, place, way_out)]


def _phones(text: str, speller: Speller, place: str) -> Spelling:
    """Return the tokens that a text names. Case does not matter, nor stress where the model has none."""
    if speller.by_pieces:
        raise AsrkitError(f"{place}: the model has letters, not phones. Write what the phrase sounds like.")
    phones = []
    for name in text.split():
        forms = (name, name.upper(), name.rstrip("012"), name.upper().rstrip("012"))
        phone = next((form for form in forms if form in speller.ids), None)
        if phone is None:
            raise AsrkitError(f'{place}: the model has no phone "{name}". Use {some(speller.ids, 80)}.')
        phones.append(phone)
    return tuple(phones)


def respelt_words(written: str, sound: str, speller: Speller, place: str) -> list[GrammarWord]:
    """Return the words of `written`, with the tokens of `sound`: other words, or phones between slashes."""
    fields = written.split()
    if sound.startswith("/"):
        return _shared_out(fields, [_phones(sound.strip("/"), speller, place)], place)
    way_out = "Write the sound in plain words."
    sounds = [field for field in sound.split() if _is_spoken(field)]
    if len(sounds) == len(fields):
        parts = [([field], own) for field, own in zip(fields, sounds)]
    else:
        parts = [(fields, sound)]
    words = []
    for own_fields, own_sound in parts:
        spellings = _joined_spellings(spoken_words(own_sound, speller, place, way_out))
        words += _shared_out(own_fields, spellings, place)
    return words


def _shared_out(fields: list[str], spellings: list[Spelling], place: str) -> list[GrammarWord]:
    """Return a word for each field. Each gets one token of a spelling, and of the rest a share by its length."""
    if min(map(len, spellings)) < len(fields):
        raise AsrkitError(f"{place}: the sound after = is too short for the phrase. Write all of it.")
    shares = np.cumsum([0, *map(len, fields)]) / sum(map(len, fields))
    parts = []
    for spelling in spellings:
        cuts = np.arange(len(shares)) + np.round(shares * (len(spelling) - len(fields))).astype(int)
        parts.append([spelling[first:last] for first, last in itertools.pairwise(cuts)])
    return [GrammarWord(field, tuple(dict.fromkeys(own)), field) for field, own in zip(fields, zip(*parts))]
