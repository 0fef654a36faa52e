"""From a phrase as people type it to the words that a model can hear."""

from __future__ import annotations

import itertools
import unicodedata

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.lang.grammars.grammar import GrammarWord
from asrkit.lang.lexicon.entries import Spelling
from asrkit.lang.lexicon.speller import Speller

_SPOKEN_PUNCTUATION = "&%@#"
_MOST_SPELLINGS = 8


def _is_spoken(field: str) -> bool:
    return any(each in _SPOKEN_PUNCTUATION or unicodedata.category(each)[0] in "LNS" for each in field)


def _spelt_field(field: str, speller: Speller, place: str, way_out: str) -> list[GrammarWord]:
    words = speller.normalizer(field)
    spellings = [tuple(speller.leniently(word)) for word in words]
    if not words or not all(spellings):
        if not speller.by_pieces and speller.g2p_path is None:
            cause = "is not in the lexicon, and the model has no G2P"
        else:
            cause = "has a digit, sign or letter that the model cannot spell"
        raise AsrkitError(f'{place}: "{field}" {cause}. {way_out}')
    written = [field, *[""] * (len(words) - 1)]
    return list(map(GrammarWord, words, spellings, written))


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
        choices = [word.spellings for word in spoken_words(own_sound, speller, place, way_out)]
        variants = itertools.islice(itertools.product(*choices), _MOST_SPELLINGS)
        words += _shared_out(own_fields, [sum(variant, ()) for variant in variants], place)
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
