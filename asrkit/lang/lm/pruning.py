"""Pruning an n-gram model by relative entropy (Stolcke 1998)."""

from __future__ import annotations

import dataclasses

import numpy as np

from asrkit.lang.lm.ngram import NgramLm
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START

_WALK_STEPS = 20
_LEAST_MASS = 1e-9
"""What is left for backing off from a history that lists every word."""


def _nodes(lm: NgramLm, length: int) -> np.ndarray:
    return np.arange(lm.first_node[length], lm.first_node[length + 1])


def _word_shares(lm: NgramLm) -> np.ndarray:
    """Return how often each word stands in the text that the model's bigrams would write, [words].

    The unigrams of a Kneser-Ney model do not tell: they count contexts.
    """
    unigrams = _nodes(lm, 1)
    bigrams = _nodes(lm, 2)
    history, word = lm.split_keys(bigrams)
    surplus = np.exp(lm.log_prob[bigrams]) - np.exp(lm.backed_off(bigrams))
    unigram_probs = np.exp(lm.log_prob[unigrams].astype(float))
    shares = unigram_probs
    for _ in range(_WALK_STEPS):
        backing_off = shares @ np.exp(lm.backoff[unigrams])
        shares = backing_off * unigram_probs + np.bincount(word, shares[history - 1] * surplus, len(shares))
        shares[lm.ids[SENTENCE_START]] = shares[lm.ids[SENTENCE_END]]
        shares[lm.ids[SENTENCE_END]] = 0
        shares /= shares.sum()
    return shares


def _unlisted_masses(lm: NgramLm, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return what is left of 1 by the words listed after each history, there and after the shorter history.

    Both are [all nodes], and their ratio is the back-off weight. Third comes the probability of each of `nodes`, the
    n-grams of one length, after the shorter history.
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


def ngram_worth(lm: NgramLm) -> np.ndarray:
    """Return the entropy that the model would gain without each n-gram, [nodes].

    Unigrams are worth infinitely much, and a history at least what any n-gram after it is.
    """
    worth = np.full(len(lm.key), np.inf)
    if lm.order == 1:
        return worth
    share = np.ones(len(lm.key))
    share[_nodes(lm, 1)] = _word_shares(lm)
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
    """Return the model of all unigrams and the `count` worthiest other n-grams, with back-offs that fit them."""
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
