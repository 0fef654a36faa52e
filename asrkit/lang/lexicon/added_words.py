"""Adding words to a lexicon without changing its tokens."""

from __future__ import annotations

from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_fields
from asrkit.lang.directory import Lang
from asrkit.lang.lexicon.entries import read_lexicon
from asrkit.lang.text.normalization import Normalizer


def read_added_words(path: Path, normalizer: Normalizer) -> dict[str, int]:
    """Return the normalised words of each line's first field, each with the number of its line."""
    line_of = {}
    for number, (written, *_) in read_fields(path):
        if written.startswith(("#", ";;;")):
            continue
        without_variant, _, _ = written.partition("(")
        words = normalizer(without_variant)
        if not words:
            raise AsrkitError(f'{path}:{number}: "{written}" is no word once normalised. Spell it out.')
        for word in words:
            line_of[word] = number
    return line_of


def with_added_words(lang: Lang, path: Path, keep_stress: bool, bare_words: bool) -> Lang:
    """Return `lang` with the pronunciations in `path`. With `bare_words`, a word alone on its line is passed over."""
    added = read_lexicon(path, lang.normalizer, keep_stress, bare_words=bare_words)
    tokens = set(lang.tokens)
    for word, number in read_added_words(path, lang.normalizer).items():
        unknown = {phone for spelling in added.get(word, ()) for phone in spelling} - tokens
        if unknown:
            raise AsrkitError(
                f'{path}:{number}: "{word}" has the phone {min(unknown)}, which is not in tokens.txt. '
                "Use those, and give each word a line of its own."
            )

    lexicon = dict(lang.lexicon)
    for word, spellings in added.items():
        lexicon[word] = list(dict.fromkeys([*lexicon.get(word, ()), *spellings]))
    return Lang.create(lang.tokens[1:], lexicon, lang.silence, lang.normalizer)


def check_added_words(lang: Lang, path: Path) -> None:
    """Refuse a word in `path` that has not found its way into the lexicon."""
    for word, number in read_added_words(path, lang.normalizer).items():
        if word not in lang.lexicon:
            raise AsrkitError(
                f'{path}:{number}: "{word}" cannot be spelt in the tokens of the transcripts. Respell it.'
            )
