"""Merging the words of an n-gram model that normalise to the same word, such as BOYS and BOYS'.

A merged word c stands for its members w, and a merged history H for its variants h. The merged model Q
lists an n-gram wherever the original P lists one of its variants, with

    Q(c | H) = Σ_h P(h | H) Σ_w P(w | h).

P(w | h) depends only on the longest suffix of h that is a node of P. So each merged n-gram keeps a weight for
each such node, and passes the weights on to the n-grams that continue it, as in the forward algorithm.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asrkit.core.progress import progress
from asrkit.fsa.trellis import group_starts
from asrkit.lang.chunks import Column, expand_ranges, weighted_chunks
from asrkit.lang.lm.ngram import Level, NgramLm, whole_histories

_MOST_VARIANTS = 32
"""A history keeps this many of its likeliest variants, which bounds the work on an LM of raw text."""
_LEAST_MASS = 1e-5
"""If less probability than this is left for back-off, it may be only the rounding error of an ARPA file."""


class _Variants(NamedTuple):
    """The variants of a run of merged n-grams, sorted by n-gram. Each n-gram has at least one."""

    ngram: np.ndarray
    """The merged n-gram, counted from the run's first."""
    node: np.ndarray
    """The longest node of the original that the variant ends with."""
    weight: np.ndarray
    """P(h | H)"""


class _Run(NamedTuple):
    """Consecutive merged n-grams of one length."""

    length: int
    first: int
    """The first one's index in its level."""
    is_mixed: np.ndarray
    """Whether each n-gram has a word with several members."""
    variants: _Variants


class _GrowingLevel:
    def __init__(self) -> None:
        self.key = Column(np.int64)
        self.log_prob = Column(np.float32)
        self.backoff = Column(np.float32)
        self.is_mixed = Column(bool)

    def take(self) -> Level:
        return Level(self.key.take(), self.log_prob.take(), self.backoff.take())


def _keep_likeliest(variants: _Variants) -> _Variants:
    """Return at most `_MOST_VARIANTS` of each n-gram's variants, with weights that sum to one."""
    counts = np.bincount(variants.ngram)
    if counts.max() > _MOST_VARIANTS:
        _, rank = expand_ranges(np.zeros_like(counts), counts)
        kept = np.lexsort((-variants.weight, variants.ngram))[rank < _MOST_VARIANTS]
        variants = _Variants(*(column[kept] for column in variants))
    total = np.bincount(variants.ngram, variants.weight)
    return variants._replace(weight=variants.weight / total[variants.ngram])


class _Merger:
    """Walks the merged trie depth first, a run at a time, which fills each level in the order of its keys."""

    def __init__(self, lm: NgramLm, merged_id: np.ndarray) -> None:
        self.levels = [_GrowingLevel() for _ in range(lm.order)]
        self._lm = lm
        self._merged_id = merged_id
        self._size = int(merged_id.max()) + 1
        self._members = np.argsort(merged_id, kind="stable")
        self._first_member = group_starts(merged_id, self._size)
        self._num_members = np.diff(self._first_member)
        self._bar = progress(None, "merging words", len(lm.key) - 1, "n-grams", unit_scale=True)

    def run(self) -> None:
        empty_history = _Variants(np.array([0]), np.array([0]), np.array([1.0]))
        with self._bar:
            self._continue(_Run(0, 0, np.array([False]), empty_history))

    def _continue(self, histories: _Run) -> None:
        """Add all n-grams that begin with `histories`."""
        lm = self._lm
        variants = histories.variants
        first_variant = group_starts(variants.ngram, len(histories.is_mixed))
        num_variants = np.diff(first_variant)

        # If P does not list a variant, its node is a shorter n-gram, whose children do not continue the variant.
        is_listed = variants.node >= lm.first_node[histories.length]
        first_child = lm.first_child(variants.node)
        num_children = (lm.first_child(variants.node + 1) - first_child) * is_listed

        for batch in weighted_chunks(np.add.reduceat(num_children, first_variant[:-1])):
            rows = slice(first_variant[batch.start], first_variant[batch.stop])
            row, children = expand_ranges(first_child[rows], num_children[rows])
            _, original_word = lm.split_keys(children)
            keys = np.sort(variants.ngram[rows][row] * self._size + self._merged_id[original_word])
            history, word = np.divmod(keys[np.diff(keys, prepend=-1) > 0], self._size)
            self._bar.update(len(children))
            for part in weighted_chunks(num_variants[history] * self._num_members[word]):
                self._add(histories, first_variant, history[part], word[part])

    def _add(self, histories: _Run, first_variant: np.ndarray, history: np.ndarray, word: np.ndarray) -> None:
        """Add the n-grams `history` + `word`, and then all that continue them. `history` indexes `histories`."""
        lm = self._lm

        # One term of the sum for each n-gram, variant of its history and member of its word.
        num_variants = first_variant[history + 1] - first_variant[history]
        ngram, variant = expand_ranges(first_variant[history], num_variants)
        pair, member = expand_ranges(self._first_member[word[ngram]], self._num_members[word[ngram]])
        ngram = ngram[pair]
        variant = variant[pair]
        log_prob, node = lm.advance(histories.variants.node[variant], self._members[member])
        term = histories.variants.weight[variant] * np.exp(log_prob)
        probability = np.bincount(ngram, term)

        level = self.levels[histories.length]
        first = len(level.key)
        level.key.extend((histories.first + history) * self._size + word)
        with np.errstate(divide="ignore"):
            level.log_prob.extend(np.log(probability))
        length = histories.length + 1
        if length == lm.order:
            return

        # An n-gram of probability zero, such as <s>, is still a history. Its variants weigh the same.
        term[probability[ngram] == 0] = 1
        codes, index = np.unique(ngram * len(lm.key) + node, return_inverse=True)
        ngram, node = np.divmod(codes, len(lm.key))
        variants = _keep_likeliest(_Variants(ngram, node, np.bincount(index, term)))

        is_listed = variants.node >= lm.first_node[length]
        backoff = np.exp(np.where(is_listed, lm.backoff[variants.node], 0), dtype=np.float64)
        with np.errstate(divide="ignore"):
            level.backoff.extend(np.log(np.bincount(variants.ngram, variants.weight * backoff)))
        is_mixed = histories.is_mixed[history] | (self._num_members[word] > 1)
        level.is_mixed.extend(is_mixed)
        self._continue(_Run(length, first, is_mixed, variants))


def _renormalize(lm: NgramLm, is_mixed: np.ndarray) -> None:
    """Set the back-off weights of the nodes `is_mixed`, so that the probabilities after each sum to one.

    γ(H) = (1 − Σ Q(c | H)) / (1 − Σ Q(c | H without its first word)), summed over the words listed after H.
    Where rounding makes that unreliable, γ stays the mean of the variants' back-off weights. A history that is not
    mixed has one variant, whose back-off weight is still exact.
    """
    for length in progress(range(2, lm.order + 1), "back-off weights", unit="orders"):
        first = lm.first_node[length]
        for part in whole_histories(lm.key, len(lm.vocabulary), first, first + lm.count(length)):
            history, word = lm.split_keys(part)
            rows = is_mixed[history]
            histories, group = np.unique(history[rows], return_inverse=True)
            shorter_log_prob, _ = lm.advance(lm.suffix[history[rows]], word[rows])
            left = 1 - np.bincount(group, np.exp(lm.log_prob[part][rows], dtype=np.float64))
            shorter_left = 1 - np.bincount(group, np.exp(shorter_log_prob))
            known = (left > _LEAST_MASS) & (shorter_left > _LEAST_MASS)
            lm.backoff[histories[known]] = np.log(left[known] / shorter_left[known])


def rename_words(lm: NgramLm, names: Sequence[str]) -> NgramLm:
    """Return the model whose word i is called `names[i]`. Words that get the same name become one."""
    ids: dict[str, int] = {}
    merged_id = np.array([ids.setdefault(name, len(ids)) for name in names])
    if len(ids) == len(names):
        return NgramLm(list(names), lm.key, lm.log_prob, lm.backoff, lm.first_node, lm.known_suffix)

    merger = _Merger(lm, merged_id)
    merger.run()
    levels = merger.levels
    del merger, lm  # the original is as large as the result
    is_mixed = np.concatenate([np.array([False]), *(level.is_mixed.take() for level in levels)])
    merged = NgramLm.from_levels(list(ids), [level.take() for level in levels])
    _renormalize(merged, is_mixed)
    return merged
