"""The one form in which the general kernels take a graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


def group_starts(keys: np.ndarray, groups: int) -> np.ndarray:
    """Return where each group begins once `keys` are sorted, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(np.bincount(keys, minlength=groups))])


@dataclass(frozen=True, eq=False)
class Trellis:
    """A graph whose labels are on its nodes, and in which some nodes take no frame.

    With v(q, t) the mass in node q after t frames, and sums running over the arcs p → q:

    - the first `len(label)` nodes *emit*: v(q, t) = x(t, label[q]) · Σ w · v(p, t − 1);
    - the others are *silent*: v(q, t) = Σ w · v(p, t). They let many arcs share a sum, which is how
      back-off stays a factor;
    - the last node is the end, and its value after the last frame is the total.

    Node 0 has no arcs into it, and holds mass 1 before the first frame. `levels` bounds groups of
    nodes: the emitting ones, then silent ones that depend on earlier groups only. Arcs are sorted by
    destination. Arc i has the log weight `weights[origin[i]]` of the graph that it came from, or 0
    where `origin[i]` is -1.
    """

    label: np.ndarray
    levels: np.ndarray
    source: np.ndarray
    target: np.ndarray
    origin: np.ndarray
    cache: dict[Any, Any] = field(default_factory=dict, repr=False)
    """Arrays that a backend has derived from this graph, kept for the next batch."""

    @classmethod
    def build(cls, label: Any, levels: Any, source: Any, target: Any, origin: Any) -> Trellis:
        """Return the trellis of arcs in any order."""
        order = np.argsort(target, kind="stable")
        return cls(
            np.asarray(label, np.uint32),
            np.asarray(levels, np.int64),
            np.asarray(source, np.uint32)[order],
            np.asarray(target, np.uint32)[order],
            np.asarray(origin, np.int64)[order],
        )

    @property
    def end(self) -> int:
        return int(self.levels[-1])

    @cached_property
    def first_arc(self) -> np.ndarray:
        return group_starts(self.target, self.end + 1).astype(np.uint32)

    @cached_property
    def by_source(self) -> tuple[np.ndarray, np.ndarray]:
        """The start of each node's outgoing arcs, and the order of arcs that groups them so."""
        first_out = group_starts(self.source, self.end + 1).astype(np.uint32)
        return first_out, np.argsort(self.source, kind="stable")

    def arc_weights(self, weights: Tensor) -> Tensor:
        """Return each arc's log weight, differentiably, given those of the original graph."""
        import torch  # decoding uses this module, and may run without it

        key = ("origin", weights.device)
        if key not in self.cache:
            self.cache[key] = torch.from_numpy(self.origin).to(weights.device, non_blocking=True)
        return torch.cat([weights.reshape(-1), weights.new_zeros(1)])[self.cache[key]]


def acceptor_trellis(num_states: int, source: np.ndarray, target: np.ndarray, label: np.ndarray) -> Trellis:
    """Return the trellis of an acceptor whose arcs take one frame each, or end the path if labelled -1.

    Arcs with the same destination and label share an emitting node. A state that has several such
    nodes gets a silent one to add them up.
    """
    taking = np.flatnonzero(label >= 0)
    span = int(label.max(initial=0)) + 1
    pairs, arc_node = np.unique(target[taking].astype(np.int64) * span + label[taking], return_inverse=True)
    node_state = np.append(0, pairs // span)
    node_label = np.append(0, pairs % span)
    emitting = len(node_state)

    # The node that stands for each state: its only emitting one, or else a silent one.
    gathers = np.bincount(node_state, minlength=num_states) != 1
    end = emitting + int(gathers.sum())
    state_node = np.empty(num_states, np.int64)
    state_node[node_state] = np.arange(emitting)
    state_node[gathers] = np.arange(emitting, end)

    arc_target = np.full(len(label), end)
    arc_target[taking] = arc_node + 1
    gathered = np.flatnonzero(gathers[node_state])
    return Trellis.build(
        label=node_label,
        levels=[0, emitting, end] if end > emitting else [0, emitting],
        source=np.append(state_node[source], gathered),
        target=np.append(arc_target, state_node[node_state[gathered]]),
        origin=np.append(np.arange(len(label)), np.full(len(gathered), -1)),
    )
