"""H∘P as a trellis: the CTC topology over a token language model."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from asrkit.fsa.token_lm import TokenLm
from asrkit.fsa.trellis import Trellis

_Terms = list[tuple[int, float]]
"""A weighted sum of nodes: (node, log weight)."""


def bigram_trellis(possible: np.ndarray) -> Trellis:
    """Return H∘P for the entries of a bigram matrix that are `possible`; its weights are the matrix.

    Token a has node a inside it, node C + a in the blank after it, and node 2C + a for their sum.
    """
    classes = len(possible)
    before, after = np.nonzero(possible)
    inside = np.arange(classes)
    in_blank = classes + inside
    either = 2 * classes + inside
    end = 3 * classes
    is_repeat = (before == after) & (after > 0)  # which has to pass through blank
    ends = [
        (np.where(is_repeat, in_blank[before], either[before]), np.where(after > 0, inside[after], end)),
        (inside[1:], inside[1:]),
        (either, in_blank),
        (inside, either),
        (in_blank, either),
    ]
    return Trellis.build(
        label=np.append(inside, np.zeros(classes)),
        levels=[0, 2 * classes, end],
        source=np.concatenate([sources for sources, _ in ends]),
        target=np.concatenate([targets for _, targets in ends]),
        origin=np.append(before * classes + after, np.full(4 * classes - 1, -1)),
    )


class _Builder:
    """Builds H∘P without expanding back-off.

    The topology needs to know the last token, so mass is kept for each pair of a state of P and a last
    token, both inside that token and in the blank after it. Silent nodes carry it down the back-off
    arcs, and each arc of P reads the sum of all that may take it.
    """

    def __init__(self, lm: TokenLm) -> None:
        self.lm = lm
        entered = {(state, token) for state, token in zip(lm.target.tolist(), lm.label.tolist()) if token}
        # Pair i has node 2i inside its token and node 2i + 1 in blank. Node 0 is also the start.
        self.inside = {pair: 2 * index for index, pair in enumerate([(0, 0), *sorted(entered)])}
        self.incoming: list[_Terms] = [[] for _ in range(2 * len(self.inside))]
        self.level = [0] * len(self.incoming)
        self.last_tokens: dict[int, set[int]] = defaultdict(set)
        """The last tokens with which mass can be in each state, after back-off too."""
        self.backing_off: dict[tuple[int, int], list[int]] = defaultdict(list)
        """For each pair, the states that back off into it."""
        for state, token in self.inside:
            while token not in self.last_tokens[state]:
                self.last_tokens[state].add(token)
                lower = int(lm.backoff[state])
                if lower < 0:
                    break
                self.backing_off[lower, token].append(state)
                state = lower
        self.mass = functools.cache(self._mass)
        self.groups = functools.cache(self._groups)

    def _sum_node(self, terms: _Terms) -> _Terms:
        """Return the same sum as at most one term, after adding a silent node if that takes one."""
        if len(terms) <= 1:
            return terms
        self.incoming.append(terms)
        self.level.append(1 + max(self.level[node] for node, _ in terms))
        return [(len(self.incoming) - 1, 0.0)]

    def _mass(self, state: int, token: int, in_blank_only: bool) -> _Terms:
        """Return all that is in `state` with this last token, or has backed off to it."""
        terms: _Terms = []
        node = self.inside.get((state, token))
        if node is not None:
            terms = [(node + 1, 0.0)] if in_blank_only else [(node, 0.0), (node + 1, 0.0)]
        for higher in self.backing_off[state, token]:
            terms += _scale(self.mass(higher, token, in_blank_only), self.lm.backoff_weight[higher])
        return self._sum_node(terms)

    def _groups(self, state: int) -> tuple[_Terms, dict[int, tuple[list[int], _Terms]]]:
        """Return the whole mass of `state`, and for each last token its group and the mass outside that group.

        "All tokens but c" is needed for every c. Subtracting would cancel, and summing afresh takes k²
        arcs for k tokens. Groups of √k take k·√k.
        """
        tokens = sorted(self.last_tokens[state])
        size = math.isqrt(len(tokens)) + 1
        groups = [tokens[first : first + size] for first in range(0, len(tokens), size)]
        group_sums = [
            self._sum_node(_join(self.mass(state, token, False) for token in group)) for group in groups
        ]
        by_token = {}
        for index, group in enumerate(groups):
            outside = self._sum_node(_join(group_sums[:index] + group_sums[index + 1 :]))
            by_token.update(dict.fromkeys(group, (group, outside)))
        return self._sum_node(_join(group_sums)), by_token

    def _mass_before(self, state: int, token: int) -> _Terms:
        """Return the mass of `state` that may start `token`: a token follows itself only through a blank."""
        everything, by_token = self.groups(state)
        if token == 0 or token not in by_token:
            return everything
        group, outside = by_token[token]
        return outside + _join(self.mass(state, last, last == token) for last in group)

    def build(self) -> tuple[Trellis, Tensor]:
        lm = self.lm
        for node in self.inside.values():
            if node:
                self.incoming[node].append((node, 0.0))
            self.incoming[node + 1] += [(node, 0.0), (node + 1, 0.0)]
        ending: _Terms = []
        lm_arcs = zip(lm.source.tolist(), lm.target.tolist(), lm.label.tolist(), lm.weight.tolist())
        for state, next_state, token, log_prob in lm_arcs:
            terms = _scale(self._mass_before(state, token), log_prob)
            if token:
                self.incoming[self.inside[next_state, token]] += terms
            else:
                ending += terms

        arcs = []
        for node, terms in enumerate([*self.incoming, ending]):
            arcs += [(before, node, log_weight) for before, log_weight in terms]
        source, target, weight = map(np.array, zip(*arcs))
        # A trellis numbers its nodes level by level, with the end last.
        position = np.append(np.argsort(np.argsort(self.level, kind="stable")), len(self.level))
        label = [each for _, token in self.inside for each in (token, 0)]
        levels = np.append(0, np.cumsum(np.bincount(self.level)))
        trellis = Trellis.build(label, levels, position[source], position[target], np.arange(len(arcs)))
        return trellis, torch.from_numpy(weight)


def _join(sums: Iterable[_Terms]) -> _Terms:
    return [term for terms in sums for term in terms]


def _scale(terms: _Terms, by: float) -> _Terms:
    return [(node, weight + by) for node, weight in terms]


def backoff_trellis(lm: TokenLm) -> tuple[Trellis, Tensor]:
    """Return H∘P and its weights."""
    return _Builder(lm).build()
