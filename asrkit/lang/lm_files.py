"""N-gram models of words or of tokens, from a file that is either ARPA or plain text."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.core.textfile import read_lines
from asrkit.lang import kneser_ney, symbols
from asrkit.lang.arpa import is_arpa, read_arpa
from asrkit.lang.ngram import NgramLm
from asrkit.lang.normalization import Normalizer
from asrkit.lang.speller import Speller

LmSource = Path | Sequence[str]
"""A file, or sentences."""
_TOKEN_PRUNING = (0, 0, 0, 1)


def lm_lines(source: LmSource) -> Iterable[str]:
    if not isinstance(source, Path):
        return source
    return (line for _, line in progress(read_lines(source), source.name, unit="lines"))


def _some(sentences: Iterable[list[int]], source: LmSource) -> Iterator[list[int]]:
    found = False
    for sentence in filter(None, sentences):
        found = True
        yield sentence
    if not found:
        name = source if isinstance(source, Path) else "the transcripts"
        raise AsrkitError(f"{name}: there is no word that the model can spell. Give text in its language.")


def read_normalized_arpa(path: Path, normalizer: Normalizer, added: Sequence[str] = ()) -> NgramLm:
    return read_arpa(path, lambda word: words[0] if len(words := normalizer(word)) == 1 else word, added)


def word_lm(source: LmSource, normalizer: Normalizer, order: int, prune: Sequence[int] = ()) -> NgramLm:
    """Read an ARPA file, or estimate a model over all words of a text."""
    if isinstance(source, Path) and is_arpa(source):
        return read_normalized_arpa(source, normalizer)
    ids = {symbols.UNKNOWN: 0}
    sentences = ([ids.setdefault(word, len(ids)) for word in normalizer(line)] for line in lm_lines(source))
    return kneser_ney.estimate(_some(sentences, source), ids, order, prune)


def token_ngram(source: LmSource, speller: Speller, order: int) -> NgramLm:
    """Read an ARPA file over tokens, or estimate a model of a text's spelling."""
    if isinstance(source, Path) and is_arpa(source):
        lm = read_arpa(source)
        if 2 * sum(word in speller.ids for word in lm.vocabulary) < len(lm.vocabulary) - 3:
            raise AsrkitError(
                f"{source}: most of its words are not tokens. Give a model over tokens, or text."
            )
        return lm

    @functools.lru_cache(maxsize=2**19)
    def spelt(word: str) -> list[int]:
        return [token - 1 for spelling in speller.encode(speller(word)[:1]) for token in spelling]

    sentences = ([t for word in speller.normalizer(line) for t in spelt(word)] for line in lm_lines(source))
    return kneser_ney.estimate(_some(sentences, source), speller.tokens[1:], order, _TOKEN_PRUNING)
