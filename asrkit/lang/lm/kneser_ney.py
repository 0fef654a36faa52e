"""Interpolated modified Kneser-Ney estimation (Chen and Goodman 1998), with pruning by count.

One length of n-gram is counted and estimated at a time, a chunk at a time. So memory holds little more
than the text, at 12 bytes a word, the counts of two lengths, and the n-grams that pruning has kept.
"""

from __future__ import annotations

import logging
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.lang.chunks import Column, chunks, weighted_chunks
from asrkit.lang.lm.ngram import MOST_NGRAMS, Level, NgramLm, whole_histories
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START

_FALLBACK_DISCOUNTS = np.array([0, 0.5, 1, 1.5])
_START = -2
_END = -1
"""The sentence marks follow the words in the vocabulary, so they are indexed from its end."""
_PASSES = 16
"""A long text's n-grams of one length are sorted in about this many shares."""
_log = logging.getLogger(__name__)


class _Counts(NamedTuple):
    """The n-grams of one length. `key` and `suffix` are as in `Level`."""

    key: np.ndarray
    times: np.ndarray
    suffix: np.ndarray


def _read_text(sentences: Iterable[Iterable[int]]) -> np.ndarray:
    """Return all sentences end to end, each between its marks."""
    text = array("i")
    for sentence in sentences:
        text.append(_START)
        text.extend(sentence)
        text.append(_END)
        if len(text) > MOST_NGRAMS:
            raise AsrkitError(
                f"the LM's text has over {MOST_NGRAMS:,} words. "
                "Estimate the LM with KenLM, and give it as an ARPA file."
            )
    if not text:
        raise ValueError("sentences is empty")
    return np.frombuffer(text, np.int32)


def _count_longer(
    text: np.ndarray, size: int, shorter: _Counts, ending_at: np.ndarray
) -> tuple[_Counts, np.ndarray]:
    """Return the n-grams one word longer than `shorter`, and their `ending_at`.

    `ending_at` holds the index of the n-gram that ends at each word of the text, or -1.
    """
    keys = Column(np.int64)
    counts = Column(np.int32)
    suffixes = Column(np.int32)
    longer_ending_at = np.full(len(text), -1, np.int32)
    history = ending_at[:-1]
    in_sentence = text[1:] != size + _START
    for share in weighted_chunks(shorter.times, len(text) // _PASSES):
        where = 1 + np.flatnonzero(in_sentence & (history >= share.start) & (history < share.stop))
        occurrences = ending_at[where - 1].astype(np.int64) * size + text[where]
        key, index, count = np.unique(occurrences, return_inverse=True, return_counts=True)
        suffix = np.empty(len(key), np.int32)
        suffix[index] = ending_at[where]
        longer_ending_at[where] = len(keys) + index
        keys.extend(key)
        counts.extend(count)
        suffixes.extend(suffix)
    return _Counts(keys.take(), counts.take(), suffixes.take()), longer_ending_at


def _count(text: np.ndarray, size: int, order: int) -> Iterator[tuple[_Counts, np.ndarray]]:
    """Yield the n-grams of each length with their adjusted counts.

    Below the top, an n-gram's adjusted count is the number of different words that precede it, if any can.
    """
    word_counts = np.zeros(size, np.int64)
    for part in chunks(0, len(text)):
        word_counts += np.bincount(text[part], minlength=size)
    counts = _Counts(np.arange(size), word_counts, np.zeros(size, np.int32))
    ending_at = text
    for _ in range(1, order):
        longer, ending_at = _count_longer(text, size, counts, ending_at)
        if len(longer.key) == 0:
            break
        preceded = np.bincount(longer.suffix, minlength=len(counts.key)).astype(np.int32)
        yield counts, np.where(preceded > 0, preceded, counts.times)
        counts = longer
    yield counts, counts.times.copy()


def _discounts(adjusted: np.ndarray) -> np.ndarray | None:
    """Return what is taken from counts of 0, 1, 2 and more, or None if that cannot be estimated.

    The estimate needs n-grams seen once, twice and three times, and fewer of each in turn. Tiny texts,
    repeated texts and phone sequences lack that.
    """
    k = np.arange(1, 4)
    n = np.array([np.count_nonzero(adjusted == times) for times in range(1, 5)], np.float64)
    if not n[:3].all():
        return None
    # D_k = k − (k + 1) · Y · n_{k+1} / n_k, where Y = n_1 / (n_1 + 2 n_2)
    discounts = k - (k + 1) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:3]
    return np.append(0, discounts) if (discounts > 0).all() else None


def _interpolate(
    counts: _Counts,
    adjusted: np.ndarray,
    kept: np.ndarray,
    discounts: np.ndarray,
    shorter_probability: np.ndarray,
    size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability of each n-gram, and the back-off weight of each history.

    P(w | h) = (a(hw) − D) / Σ a(h·) + γ(h) · P(w | h less its first word), where a is the adjusted count
    and γ(h) is the share that discounting and pruning took.
    """
    probability = np.empty(len(counts.key))
    backoff = np.ones(len(shorter_probability))
    for part in whole_histories(counts.key, size, 0, len(counts.key)):
        history = counts.key[part] // size
        group = history - history[0]
        discounted = (adjusted[part] - discounts[np.minimum(adjusted[part], 3)]) * kept[part]
        total = np.bincount(group, adjusted[part])[group]
        spared = 1 - np.bincount(group, discounted)[group] / total
        backoff[history] = spared
        probability[part] = discounted / total + spared * shorter_probability[counts.suffix[part]]
    return probability, backoff


def _pruned_level(
    counts: _Counts, probability: np.ndarray, kept: np.ndarray, shorter_kept: np.ndarray, size: int
) -> Level:
    """Return the n-grams that are kept, without back-offs yet."""
    keys = Column(np.int64)
    log_probs = Column(np.float64)
    suffixes = Column(np.int32)
    renumbered = np.cumsum(shorter_kept, dtype=np.int32) - 1
    for part in chunks(0, len(kept)):
        rows = part.start + np.flatnonzero(kept[part])
        history, word = np.divmod(counts.key[rows], size)
        keys.extend(renumbered[history].astype(np.int64) * size + word)
        log_probs.extend(np.log(probability[rows]))
        suffixes.extend(renumbered[counts.suffix[rows]])
    backoff = np.zeros(len(keys))
    return Level(keys.take(), log_probs.take(), backoff, suffixes.take())


def _estimate_levels(
    text: np.ndarray, size: int, order: int, prune: Sequence[int], unigrams: list[int]
) -> tuple[list[Level], list[int]]:
    """Return the model's levels, and the lengths whose discounts could not be estimated."""
    levels: list[Level] = []
    fallback_lengths = []
    shorter_probability = np.array([1 / (size - 1)])  # uniform over all words but <s>
    shorter_kept = np.array([True])
    counted = progress(_count(text, size, order), "estimating", order, "orders")
    for length, (counts, adjusted) in enumerate(counted, 1):
        kept = np.ones(len(counts.key), bool)
        if length == 1:
            adjusted[_START] = 0
            adjusted[unigrams] = np.maximum(adjusted[unigrams], 1)
        elif prune:
            kept = counts.times > prune[min(length, len(prune)) - 1]

        discounts = _discounts(adjusted)
        if discounts is None:
            discounts = _FALLBACK_DISCOUNTS
            fallback_lengths.append(length)

        probability, backoff = _interpolate(counts, adjusted, kept, discounts, shorter_probability, size)
        if levels:
            np.log(backoff[shorter_kept], out=levels[-1].backoff)
        levels.append(_pruned_level(counts, probability, kept, shorter_kept, size))
        shorter_probability = probability
        shorter_kept = kept
    levels[0].log_prob[_START] = -np.inf
    return levels, fallback_lengths


def estimate(
    sentences: Iterable[Iterable[int]],
    words: Collection[str],
    order: int,
    prune: Sequence[int] = (),
    name: object = None,
    unigrams: Iterable[int] = (),
) -> NgramLm:
    """Return a model of `sentences`, which are indices into `words`. Unseen words get a small share.

    An n-gram of length k > 1 that occurs at most `prune[k − 1]` times is dropped, and its mass goes to
    back-off. The last threshold holds for all greater lengths, and thresholds must not fall. `words`
    may grow while `sentences` is read. A model with a `name` says where it had to use fixed discounts.
    Each of `unigrams` that the text lacks counts as a word that was seen once, in no context.
    """
    text = _read_text(sentences)
    unigrams = list(unigrams)
    vocabulary = [*words, SENTENCE_START, SENTENCE_END]
    text %= len(vocabulary)
    levels, fallback_lengths = _estimate_levels(text, len(vocabulary), order, prune, unigrams)
    if name and fallback_lengths:
        lengths = ", ".join(f"{length}-grams" for length in fallback_lengths)
        _log.info(
            f"    {name}: the discounts of the {lengths} could not be estimated, as too few of them are rare. "
            "0.5, 1 and 1.5 are used."
        )
    return NgramLm.from_levels(vocabulary, levels)
