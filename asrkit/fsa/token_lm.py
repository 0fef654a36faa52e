"""P: a language model over tokens, as a graph with back-off arcs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from asrkit.fsa.trellis import group_starts


@dataclass(frozen=True, eq=False)
class TokenLm:
    """A weighted acceptor of token strings, in which a state may have one back-off arc.

    Back-off reads no token and may always be taken, like an epsilon: the probability of a string is
    the sum over all routes that read it. State 0 is the start. An arc with label 0 ends the string.
    Arcs are sorted by source and label, and weights are natural logarithms.
    """

    num_classes: int
    source: np.ndarray
    target: np.ndarray
    label: np.ndarray
    weight: np.ndarray
    backoff: np.ndarray
    """The state that each state backs off to, or -1."""
    backoff_weight: np.ndarray

    @classmethod
    def build(
        cls,
        num_classes: int,
        source: Any,
        target: Any,
        label: Any,
        weight: Any,
        backoff: Any,
        backoff_weight: Any,
    ) -> TokenLm:
        """Return the model of arcs in any order, without those of probability zero."""
        order = np.lexsort((label, source))
        order = order[np.asarray(weight)[order] > -np.inf]
        label = np.asarray(label, np.int64)[order]
        return cls(
            num_classes=num_classes,
            source=np.asarray(source, np.int64)[order],
            target=np.where(label == 0, -1, np.asarray(target, np.int64)[order]),
            label=label,
            weight=np.asarray(weight, np.float64)[order],
            backoff=np.asarray(backoff, np.int64),
            backoff_weight=np.asarray(backoff_weight, np.float64),
        )

    @classmethod
    def from_bigram(cls, bigram: np.ndarray) -> TokenLm:
        """Return the graph of a matrix of log P(column | row), whose row 0 is the start and column 0 the end."""
        classes = len(bigram)
        before, after = np.divmod(np.arange(classes * classes), classes)
        return cls.build(
            classes, before, after, after, bigram.ravel(), np.full(classes, -1), np.zeros(classes)
        )

    @property
    def num_states(self) -> int:
        return len(self.backoff)

    @cached_property
    def first_arc(self) -> np.ndarray:
        return group_starts(self.source, self.num_states)

    def as_bigram(self) -> np.ndarray | None:
        """Return the same model as a float32 matrix, or None if its state is more than the last token."""
        reading = self.label > 0
        state_after = np.full(self.num_classes, -1)
        state_after[self.label[reading]] = self.target[reading]
        if (state_after[self.label[reading]] != self.target[reading]).any():
            return None
        state_after[0] = 0
        bigram = np.full((self.num_classes, self.num_classes), -np.inf, np.float32)
        for token, state in enumerate(state_after):
            row = np.full(self.num_classes, -np.inf)
            backed_off = 0.0
            while state >= 0:
                arcs = slice(self.first_arc[state], self.first_arc[state + 1])
                np.logaddexp.at(row, self.label[arcs], backed_off + self.weight[arcs])
                backed_off += self.backoff_weight[state]
                state = self.backoff[state]
            bigram[token] = row
        return bigram
