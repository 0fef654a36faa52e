"""Pruning an n-gram model by relative entropy (Stolcke 1998), and interpolating two models.

Both change the set of n-grams, and then compute the back-off weights again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from asrkit.lang.lm.ngram import Level, NgramLm
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START

_POWER_ITERATIONS = 20
_LEAST_MASS = 1e-9
"""The floor on the probability that is left for back-off, as after a history that lists every word."""

_MIXTURE_WEIGHTS = np.arange(1, 20) / 20
_LEAST_PROBABILITY = 1e-30


def _nodes(lm: NgramLm, length: int) -> np.ndarray:
    return np.arange(lm.first_node[length], lm.first_node[length + 1])


def _word_frequencies(lm: NgramLm) -> np.ndarray:
    """Return the stationary distribution of the model's bigrams, [words].

    The unigrams of a Kneser-Ney model cannot serve as word frequencies, because they count contexts.
    """
    unigrams = _nodes(lm, 1)
    bigrams = _nodes(lm, 2)
    history, word = lm.split_keys(bigrams)
    surplus = np.exp(lm.log_prob[bigrams]) - np.exp(lm.backed_off(bigrams))
    unigram_probs = np.exp(lm.log_prob[unigrams].astype(float))
    shares = unigram_probs
    for _ in range(_POWER_ITERATIONS):
        backing_off = shares @ np.exp(lm.backoff[unigrams])
        shares = backing_off * unigram_probs + np.bincount(word, shares[history - 1] * surplus, len(shares))
        shares[lm.ids[SENTENCE_START]] = shares[lm.ids[SENTENCE_END]]
        shares[lm.ids[SENTENCE_END]] = 0
        shares /= shares.sum()
    return shares


def _unlisted_masses(lm: NgramLm, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the numerator and denominator of each history's back-off weight, and lower-order probabilities.

    `nodes` are all n-grams of one length. For a history h and its back-off history h', the first two are
    1 − Σ P(w | h) and 1 − Σ P(w | h') over the words listed after h, [all nodes]. The third is P(w | h'), [nodes].
    """
    history, word = lm.split_keys(nodes)
    lower = np.exp(lm.advance(lm.suffix[history], word)[0])
    left = 1 - np.bincount(history, np.exp(lm.log_prob[nodes]), len(lm.key))
    left_below = 1 - np.bincount(history, lower, len(lm.key))
    return np.maximum(left, _LEAST_MASS), np.maximum(left_below, _LEAST_MASS), lower


def renew_backoffs(lm: NgramLm) -> None:
    """Set the back-off weights so that the probabilities after each history sum to 1."""
    for length in range(2, lm.order + 1):
        left, left_below, _ = _unlisted_masses(lm, _nodes(lm, length))
        histories = _nodes(lm, length - 1)
        lm.backoff[histories] = np.log(left[histories] / left_below[histories])


def measure_importance(lm: NgramLm) -> np.ndarray:
    """Return the relative entropy that removing each n-gram would cause, [nodes].

    It is infinite for unigrams. A history gets at least the value of any n-gram that continues it.
    """
    worth = np.full(len(lm.key), np.inf)
    if lm.order == 1:
        return worth
    share = np.ones(len(lm.key))
    share[_nodes(lm, 1)] = _word_frequencies(lm)
    for length in range(2, lm.order + 1):
        nodes = _nodes(lm, length)
        history, _ = lm.split_keys(nodes)
        prob = np.exp(lm.log_prob[nodes].astype(float))
        share[nodes] = share[history] * prob
        left, left_below, lower = _unlisted_masses(lm, nodes)
        backoff = np.log(left[history] / left_below[history])
        new_backoff = np.log((left[history] + prob) / (left_below[history] + lower))
        own_change = prob * (lm.log_prob[nodes] - new_backoff - np.log(np.maximum(lower, 1e-99)))
        worth[nodes] = share[history] * (own_change + left[history] * (backoff - new_backoff))
    for length in range(lm.order, 2, -1):
        nodes = _nodes(lm, length)
        np.maximum.at(worth, lm.split_keys(nodes)[0], worth[nodes])
    return worth


def prune_lm(lm: NgramLm, worth: np.ndarray, count: int) -> NgramLm:
    """Return the model of all unigrams and the `count` other n-grams with the highest `worth`."""
    kept = np.sort(np.argsort(-worth, kind="stable")[: lm.first_node[2] + count])
    history, word = lm.split_keys(kept)
    key = np.searchsorted(kept, history) * len(lm.vocabulary) + word
    key[0] = -1
    first_node = np.unique(np.searchsorted(kept, lm.first_node)).tolist()
    backoff = np.zeros(len(kept), lm.backoff.dtype)
    small = dataclasses.replace(
        lm, key=key, log_prob=lm.log_prob[kept], backoff=backoff, first_node=first_node, known_suffix=None
    )
    renew_backoffs(small)
    return small


def _advance(lm: NgramLm, history: np.ndarray, word: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each word's probability and the history after it. The word -1, which the model lacks, gets 0."""
    log_prob, node = lm.advance(history, np.maximum(word, 0))
    return np.exp(log_prob) * (word >= 0), node * (word >= 0)


def _word_probabilities(lm: NgramLm, sentences: Sequence[Sequence[str]]) -> np.ndarray:
    """Return the probability of every word and sentence end: all first words, then all second words, and so on."""
    longest_first = sorted(([*words, SENTENCE_END] for words in sentences), key=len, reverse=True)
    history = np.full(len(sentences), lm.ids[SENTENCE_START] + 1)
    parts = []
    for place in range(len(longest_first[0])):
        word = np.array([lm.ids.get(words[place], -1) for words in longest_first if len(words) > place])
        probability, history = _advance(lm, history[: len(word)], word)
        parts.append(probability)
    return np.concatenate(parts)


def best_weight(first: NgramLm, second: NgramLm, sentences: Iterable[Sequence[str]]) -> tuple[float, float]:
    """Return the weight of `second` that gives `sentences` the lowest perplexity, and that perplexity.

    Words that both models lack do not count.
    """
    sentence_list = list(sentences)
    of_first = _word_probabilities(first, sentence_list)
    of_second = _word_probabilities(second, sentence_list)
    is_known = of_first + of_second > 0
    entropies = [
        -np.log((1 - weight) * of_first[is_known] + weight * of_second[is_known]).mean()
        for weight in _MIXTURE_WEIGHTS
    ]
    return float(_MIXTURE_WEIGHTS[np.argmin(entropies)]), float(np.exp(min(entropies)))


def interpolate(first: NgramLm, second: NgramLm, weight: float) -> NgramLm:
    """Return (1 − `weight`) · `first` + `weight` · `second` as one back-off model.

    It is exact for the n-grams that either model lists. All others back off.
    """
    models = (first, second)
    vocabulary = list(dict.fromkeys([*first.vocabulary, *second.vocabulary]))
    ids = {word: index for index, word in enumerate(vocabulary)}
    new_word = [np.array([ids[word] for word in lm.vocabulary]) for lm in models]
    own_word = [np.array([lm.ids.get(word, -1) for word in vocabulary]) for lm in models]

    # For the previous level: the index in it of each model's n-grams, and each model's node for each of its n-grams.
    places = [np.zeros(1, np.int64) for _ in models]
    histories = [np.zeros(1, np.int64) for _ in models]
    levels = []
    for length in range(1, max(first.order, second.order) + 1):
        own_keys = []
        for lm, place, renamed in zip(models, places, new_word):
            if not lm.count(length):
                own_keys.append(np.zeros(0, np.int64))
                continue
            history, word = lm.split_keys(slice(*lm.first_node[length : length + 2]))
            own_keys.append(place[history - lm.first_node[length - 1]] * len(vocabulary) + renamed[word])
        key = np.union1d(*own_keys)
        places = [np.searchsorted(key, own) for own in own_keys]
        history, word = np.divmod(key, len(vocabulary))
        steps = [
            _advance(lm, before[history], own[word]) for lm, before, own in zip(models, histories, own_word)
        ]
        histories = [after for _, after in steps]
        mean = (1 - weight) * steps[0][0] + weight * steps[1][0]
        levels.append(Level(key, np.log(np.maximum(mean, _LEAST_PROBABILITY)), np.zeros(len(key))))
    lm = NgramLm.from_levels(vocabulary, levels)
    renew_backoffs(lm)
    return lm
