"""Interpolated modified Kneser-Ney estimation (Chen and Goodman 1998), with pruning by count."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from asrkit.lang.ngram import NgramLm
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START

_FALLBACK_DISCOUNTS = np.array([0, 0.5, 1, 1.5])


def _discounts(counts: np.ndarray) -> np.ndarray:
    """Return what is taken from counts of 0, 1, 2 and more.

    The estimate needs n-grams seen once, twice and three times, and fewer of each in turn. Tiny texts
    and phone sequences lack that, and get fixed discounts.
    """
    n = np.bincount(np.minimum(counts, 5), minlength=6)[1:5].astype(np.float64)
    if not n[:3].all():
        return _FALLBACK_DISCOUNTS
    k = np.arange(1, 4)
    discounts = k - (k + 1) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:3]
    return np.append(0, discounts) if (discounts > 0).all() else _FALLBACK_DISCOUNTS


def _count(text: np.ndarray, size: int, order: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[int]]:
    """Return the key, the count and the suffix of every n-gram, and where each length begins."""
    keys, counts = [np.array([-1]), np.arange(size)], [np.array([0]), np.bincount(text, minlength=size)]
    suffixes, first_node = [np.zeros(size + 1, np.int64)], [0, 1, size + 1]
    ending_here = text.astype(np.int64) + 1
    for _ in range(2, order + 1):
        where = 1 + np.flatnonzero((ending_here[:-1] > 0) & (text[1:] != size - 2))
        key, index, count = np.unique(
            ending_here[where - 1] * size + text[where], return_inverse=True, return_counts=True
        )
        suffix = np.empty(len(key), np.int64)
        suffix[index] = ending_here[where]
        ending_here[:] = 0
        ending_here[where] = first_node[-1] + index
        keys.append(key)
        counts.append(count)
        suffixes.append(suffix)
        first_node.append(first_node[-1] + len(key))
    return np.concatenate(keys), np.concatenate(counts), np.concatenate(suffixes), first_node


def estimate(
    sentences: Iterable[Iterable[int]], words: Collection[str], order: int, prune: Sequence[int] = ()
) -> NgramLm:
    """Estimate a model of `sentences`, which are indices into `words`. Unseen words get a small share.

    An n-gram of length k > 1 that occurs at most `prune[k − 1]` times is dropped, and its mass goes to
    back-off. The last threshold holds for all greater lengths, and thresholds must not fall. `words`
    may grow while `sentences` is read.
    """
    text = array("i")
    for sentence in sentences:
        text.append(-2)
        text.extend(sentence)
        text.append(-1)
    if not text:
        raise ValueError("sentences is empty")
    size = len(words) + 2
    start = size - 2
    key, count, suffix, first_node = _count(np.frombuffer(text, np.int32) % size, size, order)
    parent = key // size

    # Below the top, an n-gram counts the different words that precede it, if any can.
    preceded = np.bincount(suffix[first_node[2] :], minlength=len(key))
    adjusted = np.where(preceded > 0, preceded, count)
    adjusted[[0, start + 1]] = 0
    keep = np.ones(len(key), bool)
    probability, backoff = np.full(len(key), 1 / (size - 1)), np.ones(len(key))
    for length in range(1, order + 1):
        nodes = slice(first_node[length], first_node[length + 1])
        if length > 1 and prune:
            keep[nodes] = count[nodes] > prune[min(length, len(prune)) - 1]
        own = (adjusted[nodes] - _discounts(adjusted[nodes])[np.minimum(adjusted[nodes], 3)]) * keep[nodes]
        total = np.bincount(parent[nodes], adjusted[nodes])
        histories = np.flatnonzero(total)
        backoff[histories] = 1 - np.bincount(parent[nodes], own)[histories] / total[histories]
        probability[nodes] = own / total[parent[nodes]] + backoff[parent[nodes]] * probability[suffix[nodes]]

    log_prob = np.log(probability)
    log_prob[start + 1] = -np.inf
    renumbered = np.cumsum(keep) - 1
    key = np.append(-1, (renumbered[parent] * size + key % size)[keep][1:])
    first_node = [0, *(int(renumbered[node - 1]) + 1 for node in first_node[1:])]
    while first_node[-1] == first_node[-2]:
        first_node.pop()
    return NgramLm(
        [*words, SENTENCE_START, SENTENCE_END], key, log_prob[keep], np.log(backoff[keep]), first_node
    )
