"""Adding words to a lexicon without changing its tokens."""

from __future__ import annotations

from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_fields
from asrkit.lang.directory import Lang
from asrkit.lang.lexicon.entries import read_lexicon
from asrkit.lang.text.normalization import Normalizer


def read_added_words(path: Path, normalizer: Normalizer) -> dict[str, int]:
    """Return the normalised first field of each line, with the line's number."""
    lines = (
        (number, fields[0]) for number, fields in read_fields(path) if not fields[0].startswith(("#", ";;;"))
    )
    return {word: number for number, written in lines for word in normalizer(written.split("(")[0])}


def with_added_words(lang: Lang, path: Path, by_phones: bool, keep_stress: bool) -> Lang:
    """Characters and BPE pieces have spelt the words already, if they could."""
    entries = read_lexicon(path, lang.normalizer, keep_stress) if by_phones else {}
    for word, number in read_added_words(path, lang.normalizer).items():
        if unknown := {phone for spelling in entries.get(word, ()) for phone in spelling} - set(lang.tokens):
            raise AsrkitError(
                f'{path}:{number}: "{word}" has the phone {min(unknown)}, which is not in tokens.txt. Use those.'
            )
        if word not in entries and word not in lang.lexicon:
            raise AsrkitError(
                f'{path}:{number}: "{word}" cannot be spelt in the tokens of the transcripts. Respell it.'
            )
    merged = {
        word: list(dict.fromkeys([*lang.lexicon.get(word, ()), *more])) for word, more in entries.items()
    }
    return Lang.create(lang.tokens[1:], lang.lexicon | merged, lang.silence, lang.normalizer)
