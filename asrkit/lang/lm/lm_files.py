"""N-gram models of words or of tokens, from a file that is either ARPA or plain text."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.cache import cached
from asrkit.core.errors import AsrkitError, some
from asrkit.core.progress import progress
from asrkit.core.textfile import read_lines
from asrkit.lang import symbols
from asrkit.lang.bad_lines import BadLines
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.lm import kneser_ney
from asrkit.lang.lm.arpa import is_arpa, read_arpa
from asrkit.lang.lm.ngram import NgramLm, save_lm
from asrkit.lang.text.normalization import Normalizer

_NAMED = 10

LmSource = Path | Sequence[str]
"""A file, or sentences."""
_TOKEN_PRUNING = (0, 0, 0, 1)

_log = logging.getLogger(__name__)


def warn_of_words(words: Collection[str], total: int, source: object, fate: str) -> None:
    """Warn that `words`, if there are any, of the `total` distinct words of `source` meet a `fate`."""
    if words:
        _log.warning(f"{len(words):,} of the {total:,} words of {source} {fate}: {some(words, _NAMED)}")


class Additions(NamedTuple):
    """The text and the words that the user adds to an LM, with --add-text and --add-words."""

    text: Path | None = None
    words: Sequence[str] = ()
    """Normalised."""

    def lines(self) -> Iterable[str]:
        """Return the additions as sentences. Each added word is a sentence."""
        return itertools.chain(lm_lines(self.text or ()), self.words)


_NOTHING_ADDED = Additions()


def numbered_lm_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the lines of an LM's text with their numbers. A few undecodable lines are reported and left out."""
    bad = BadLines(path)
    good = 0
    for number, line in progress(read_lines(path, bad.add), path.name, unit="lines"):
        good += 1
        yield number, line
    bad.report(good)


def lm_lines(source: LmSource) -> Iterable[str]:
    """Return the sentences of a text."""
    if isinstance(source, Path):
        return (line for _, line in numbered_lm_lines(source))
    return source


def source_name(source: LmSource) -> str:
    return str(source) if isinstance(source, Path) else "the transcripts"


def _drop_empty(sentences: Iterable[list[int]], source: LmSource) -> Iterator[list[int]]:
    """Yield the sentences that have words. Raise an error if there are none."""
    found = False
    for sentence in sentences:
        if sentence:
            found = True
            yield sentence
    if not found:
        raise AsrkitError(
            f"{source_name(source)}: there is no word that the model can spell. Give text in its language."
        )


def read_normalized_arpa(path: Path, normalizer: Normalizer, added: Sequence[str] = ()) -> NgramLm:
    """Return the model in an ARPA file, with its words normalised.

    A word that normalises to several words, to none or to `<UNK>` keeps its written form, so it is never used.
    """
    unusable = []

    def rename(written: str) -> str:
        words = normalizer(written)
        if len(words) == 1 and words != [symbols.UNKNOWN]:
            return words[0]
        unusable.append(written)
        return written

    lm = read_arpa(path, rename, added)
    total = sum(word not in symbols.LM_MARKS for word in lm.vocabulary)
    warn_of_words(unusable, total, path, "are not one word once normalised, and can never be used")
    return lm


def convert_arpa(path: Path, normalizer: Normalizer, added: Sequence[str], cache: Path) -> Path:
    """Return a file that `load_lm` reads, with `read_normalized_arpa`'s model. It is made once, in `cache`."""
    return cached(
        cache / "lm.npz",
        {"arpa": path, "rules": dataclasses.asdict(normalizer), "added": list(added)},
        lambda output: save_lm(output, read_normalized_arpa(path, normalizer, added)),
        keep_older=False,
        is_whole=zipfile.is_zipfile,
    )


def word_lm(
    source: LmSource,
    normalizer: Normalizer,
    order: int,
    prune: Sequence[int] = (),
    additions: Additions = _NOTHING_ADDED,
) -> NgramLm:
    """Return the model in an ARPA file, or one that is estimated over all words of a text.

    Added text is appended to a text. Each other added word that the model lacks gets a unigram.
    """
    if isinstance(source, Path) and is_arpa(source):
        added_words = dict.fromkeys(word for line in additions.lines() for word in normalizer(line))
        return read_normalized_arpa(source, normalizer, list(added_words))
    ids = {symbols.UNKNOWN: 0}

    def sentences() -> Iterator[list[int]]:
        for line in itertools.chain(lm_lines(source), lm_lines(additions.text or ())):
            yield [ids.setdefault(word, len(ids)) for word in normalizer(line)]

    unigrams = (ids.setdefault(word, len(ids)) for word in additions.words)
    return kneser_ney.estimate(
        _drop_empty(sentences(), source), ids, order, prune, source_name(source), unigrams
    )


def _read_token_arpa(path: Path, tokenizer: Tokenizer) -> NgramLm:
    lm = read_arpa(path)
    words = [word for word in lm.vocabulary if word not in symbols.LM_MARKS]
    unknown = [word for word in words if word not in tokenizer.ids]
    if 2 * len(unknown) > len(words):
        raise AsrkitError(f"{path}: most of its words are not tokens. Give a model over tokens, or text.")
    warn_of_words(unknown, len(words), path, "are not tokens, and are left out")
    return lm


def token_ngram(
    source: LmSource, tokenizer: Tokenizer, order: int, additions: Additions = _NOTHING_ADDED
) -> NgramLm:
    """Return the model in an ARPA file over tokens, or one that is estimated from the tokenized text."""
    if isinstance(source, Path) and is_arpa(source):
        return _read_token_arpa(source, tokenizer)
    ids = {token: index for index, token in enumerate(tokenizer.tokens[1:])}
    spelt: dict[str, list[int]] = {}

    def spell(word: str) -> list[int]:
        if word not in spelt:
            spellings = tokenizer(word)
            spelt[word] = [ids[token] for token in spellings[0]] if spellings else []
        return spelt[word]

    def sentences() -> Iterator[list[int]]:
        for line in itertools.chain(lm_lines(source), additions.lines()):
            yield [token for word in tokenizer.normalizer(line) for token in spell(word)]

    name = source_name(source)
    lm = kneser_ney.estimate(
        _drop_empty(sentences(), source), tokenizer.tokens[1:], order, _TOKEN_PRUNING, name
    )
    unspellable = [word for word, tokens in spelt.items() if not tokens]
    warn_of_words(unspellable, len(spelt), name, "cannot be spelt and are left out")
    return lm
