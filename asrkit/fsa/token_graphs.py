"""Batches of graphs over token strings, before the CTC topology is applied."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from asrkit.fsa.trellis import Trellis


class TokenGraphs(NamedTuple):
    """One acceptor of token strings an utterance, with the labels on the states.

    Utterance i owns the states from `first_state[i]` and the arcs from `first_arc[i]`, and its arcs
    count states from its own first. That one is the start and has label 0. An arc reads the label of
    its target, or ends the string if its target is -1. The weights are kept apart, one an arc, so
    that they can be a differentiable tensor. All arrays are int64.
    """

    first_state: np.ndarray
    label: np.ndarray
    first_arc: np.ndarray
    source: np.ndarray
    target: np.ndarray

    @classmethod
    def linear(cls, tokens: np.ndarray, counts: np.ndarray) -> TokenGraphs:
        """Return graphs that each accept one string; `tokens` holds the strings end to end."""
        first = np.zeros(len(counts) + 1, np.int64)
        np.cumsum(counts + 1, out=first[1:])
        source = np.arange(first[-1]) - np.repeat(first[:-1], counts + 1)
        label = np.zeros(first[-1], np.int64)
        label[source > 0] = tokens
        target = source + 1
        target[first[1:] - 1] = -1
        return cls(first, label, first, source, target)

    def token_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the token before and the token after each arc; 0 is the start and the end."""
        offset = np.repeat(self.first_state[:-1], np.diff(self.first_arc))
        return self.label[offset + self.source], self.label[offset + np.maximum(self.target, 0)]

    def arcs_of(self, row: int) -> slice:
        return slice(int(self.first_arc[row]), int(self.first_arc[row + 1]))

    def trellis(self, row: int) -> Trellis:
        """Return H∘graph for one utterance. State q becomes node 2q, inside its token, and 2q + 1, in blank."""
        label = self.label[self.first_state[row] : self.first_state[row + 1]]
        source = self.source[self.arcs_of(row)]
        target = self.target[self.arcs_of(row)]
        inside = 2 * np.arange(len(label))
        in_blank = inside + 1
        end = 2 * len(label)
        arcs = np.arange(len(source))
        entered = np.where(target < 0, end, 2 * target)
        # A token can follow itself only through a blank.
        direct = (target < 0) | (label[source] != label[target])
        ends = [
            (in_blank[source], entered),
            (inside[source[direct]], entered[direct]),
            (inside[1:], inside[1:]),
            (inside, in_blank),
            (in_blank, in_blank),
        ]
        return Trellis.build(
            label=np.stack([label, np.zeros_like(label)], axis=1).ravel(),
            levels=[0, end],
            source=np.concatenate([sources for sources, _ in ends]),
            target=np.concatenate([targets for _, targets in ends]),
            origin=np.concatenate([arcs, arcs[direct], np.full(3 * len(label) - 1, -1)]),
        )
