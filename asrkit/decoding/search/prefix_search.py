"""CTC prefix beam search: the token string whose alignments together are the likeliest."""

from __future__ import annotations

from typing import Any

import numpy as np

from asrkit.core.compute.kernels import inline, kernel
from asrkit.decoding.search.graph_search import Scales, penalized
from asrkit.fsa.token_lm import TokenLm


@inline
def _step(lm: Any, state: int, token: int) -> Any:
    """Return the log probability of `token` over all routes of back-off, and the longest history after it."""
    first_arc, label, target, weight, backoff, backoff_weight = lm
    total, factor, after = -np.inf, 0.0, -1
    while state >= 0:
        first, last = first_arc[state], first_arc[state + 1]
        arc = first + np.searchsorted(label[first:last], token)
        if arc < last and label[arc] == token:
            total, after = np.logaddexp(total, factor + weight[arc]), target[arc] if after < 0 else after
        factor, state = factor + backoff_weight[state], backoff[state]
    return total, after


@inline
def _mass(masses: Any, prefix: int) -> float:
    return masses[prefix] if prefix in masses else -np.inf  # noqa: SIM401 (numba's get gives an optional type)


@kernel
def _search(x: Any, lm: Any, lm_scale: float, penalty: Any, width: int, beam: float) -> Any:
    # A prefix is a node of a trie. A live one has a probability of ending in blank, and one of ending in its token.
    parent, last, state, prior = [-1], [0], [0], [0.0]
    children, live, classes = {-1: 0}, [(0.0, 0, 0.0, -np.inf)], x.shape[1]
    for frame in x:
        in_blank, in_token = {0: 0.0}, {0: 0.0}
        in_blank.clear()
        in_token.clear()
        likely = sorted([(-frame[c], c) for c in range(1, classes) if frame[c] > frame.max() - beam])[:width]
        for _, prefix, blank, token in live:
            either = np.logaddexp(blank, token)
            in_blank[prefix] = either + frame[0]
            in_token[prefix] = np.logaddexp(_mass(in_token, prefix), token + frame[last[prefix]])
            for _, c in likely:
                child = children.setdefault(prefix * classes + c, len(parent))
                if child == len(parent):
                    value, after = _step(lm, state[prefix], c)
                    parent.append(prefix)
                    last.append(c)
                    state.append(after)
                    prior.append(prior[prefix] + lm_scale * value - penalty[c] if after >= 0 else -np.inf)
                value = (blank if c == last[prefix] else either) + frame[c]
                in_token[child] = np.logaddexp(_mass(in_token, child), value)
        ranked = live[:0]
        for prefix, token in in_token.items():
            blank = _mass(in_blank, prefix)
            ranked.append((-np.logaddexp(blank, token) - prior[prefix], prefix, blank, token))
        live = sorted(ranked)[:width]
    best, tokens = live[0][1], [0][:0]
    lowest = np.inf
    for cost, prefix, _, _ in live:
        cost -= lm_scale * _step(lm, state[prefix], 0)[0]
        if cost < lowest:
            lowest, best = cost, prefix
    while best:
        tokens.append(last[best])
        best = parent[best]
    return tokens[::-1]


def prefix_search(
    x: np.ndarray, lm: TokenLm | None, starts_word: np.ndarray, scales: Scales, width: int, beam: float
) -> list[int]:
    """Keep `width` prefixes, and extend them by a frame's `width` best tokens within `beam` of its very best."""
    if lm is None:
        classes = np.arange(x.shape[1])
        lm = TokenLm.build(len(classes), 0 * classes, 0 * classes, classes, 0.0 * classes, [-1], [0])
    arrays = (lm.first_arc, lm.label, lm.target, lm.weight, lm.backoff, lm.backoff_weight)
    penalty = float(scales.word_penalty) * starts_word
    return _search(
        penalized(x, scales.blank_penalty), arrays, float(scales.lm_scale), penalty, width, float(beam)
    )
