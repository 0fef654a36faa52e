"""H∘P as a trellis: the CTC topology over a token language model."""

from __future__ import annotations

import functools
import math
from collections import defaultdict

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
    a = np.arange(classes)
    repeated = (before == after) & (after > 0)
    return Trellis.build(
        np.append(a, np.zeros(classes)),
        [0, 2 * classes, 3 * classes],
        np.concatenate(
            [before + np.where(repeated, classes, 2 * classes), a[1:], 2 * classes + a, a, classes + a]
        ),
        np.concatenate(
            [np.where(after > 0, after, 3 * classes), a[1:], classes + a, 2 * classes + a, 2 * classes + a]
        ),
        np.append(before * classes + after, np.full(4 * classes - 1, -1)),
    )


class _Builder:
    """Builds H∘P without expanding back-off.

    The topology needs to know the last token, so mass is kept for each pair of a state of P and a last
    token, both inside that token and in the blank after it. Silent nodes carry it down the back-off
    arcs, and each arc of P reads the sum of all that may take it.
    """

    def __init__(self, lm: TokenLm) -> None:
        self.lm = lm
        entered = sorted({(q, a) for q, a in zip(lm.target.tolist(), lm.label.tolist()) if a})
        # Pair i has node 2i inside its token and node 2i + 1 in blank. Node 0 is also the start.
        self.inside = {pair: 2 * i for i, pair in enumerate([(0, 0), *entered])}
        self.incoming: list[_Terms] = [[] for _ in range(2 * len(self.inside))]
        self.level = [0] * len(self.incoming)
        self.last_tokens: dict[int, set[int]] = defaultdict(set)
        self.backing_off: dict[tuple[int, int], list[int]] = defaultdict(list)
        for q, a in self.inside:
            while a not in self.last_tokens[q]:
                self.last_tokens[q].add(a)
                if (lower := int(lm.backoff[q])) < 0:
                    break
                self.backing_off[lower, a].append(q)
                q = lower
        self.mass = functools.cache(self._mass)
        self.groups = functools.cache(self._groups)

    def _summed(self, terms: _Terms) -> _Terms:
        if len(terms) <= 1:
            return terms
        self.incoming.append(terms)
        self.level.append(1 + max(self.level[node] for node, _ in terms))
        return [(len(self.incoming) - 1, 0.0)]

    def _mass(self, q: int, a: int, in_blank_only: bool) -> _Terms:
        """All that is in state q with last token a, or has backed off to it."""
        terms: _Terms = []
        if (node := self.inside.get((q, a))) is not None:
            terms = [(node + 1, 0.0)] if in_blank_only else [(node, 0.0), (node + 1, 0.0)]
        for higher in self.backing_off[q, a]:
            terms += _scaled(self.mass(higher, a, in_blank_only), self.lm.backoff_weight[higher])
        return self._summed(terms)

    def _groups(self, q: int) -> tuple[_Terms, dict[int, tuple[list[int], _Terms]]]:
        """Return the whole mass of q, and for each last token its group and the mass outside that group.

        "All tokens but c" is needed for every c. Subtracting would cancel, and summing afresh takes k²
        arcs for k tokens. Groups of √k take k·√k.
        """
        tokens = sorted(self.last_tokens[q])
        size = math.isqrt(len(tokens)) + 1
        groups = [tokens[i : i + size] for i in range(0, len(tokens), size)]
        sums = [self._summed([term for a in group for term in self.mass(q, a, False)]) for group in groups]
        places = {}
        for i, group in enumerate(groups):
            outside = self._summed([term for j, terms in enumerate(sums) if j != i for term in terms])
            places.update(dict.fromkeys(group, (group, outside)))
        return self._summed([term for terms in sums for term in terms]), places

    def _may_read(self, q: int, c: int) -> _Terms:
        """The mass of q that may start token c: a token follows itself only through a blank."""
        everything, places = self.groups(q)
        if c == 0 or c not in places:
            return everything
        group, outside = places[c]
        return outside + [term for a in group for term in self.mass(q, a, a == c)]

    def build(self) -> tuple[Trellis, Tensor]:
        lm = self.lm
        ending: _Terms = []
        for node in self.inside.values():
            self.incoming[node] += [(node, 0.0)] if node else []
            self.incoming[node + 1] += [(node, 0.0), (node + 1, 0.0)]
        for q, target, c, weight in zip(
            *(column.tolist() for column in (lm.source, lm.target, lm.label, lm.weight))
        ):
            terms = _scaled(self._may_read(q, c), weight)
            (self.incoming[self.inside[target, c]] if c else ending).extend(terms)
        position = np.append(np.argsort(np.argsort(self.level, kind="stable")), len(self.level))
        arcs = [(p, q, weight) for q, terms in enumerate([*self.incoming, ending]) for p, weight in terms]
        source, target, weight = (np.array(column) for column in zip(*arcs))
        label = [token for _, a in self.inside for token in (a, 0)]
        levels = np.append(0, np.cumsum(np.bincount(self.level)))
        trellis = Trellis.build(label, levels, position[source], position[target], np.arange(len(arcs)))
        return trellis, torch.from_numpy(weight)


def _scaled(terms: _Terms, by: float) -> _Terms:
    return [(node, weight + by) for node, weight in terms]


def backoff_trellis(lm: TokenLm) -> tuple[Trellis, Tensor]:
    """Return H∘P and its weights."""
    return _Builder(lm).build()
