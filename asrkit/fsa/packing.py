"""A batch of token graphs as the tables that the GPU's kernels read.

Packing needs no device, so a loader's worker can do it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.fsa.token_graphs import TokenGraphs
from asrkit.fsa.trellis import group_starts


class GraphTables(NamedTuple):
    """States are numbered through the whole batch. Each graph gets a last state, with label 0, for its end.

    Every arc is listed twice: among the arcs into its target for the forward direction, and among those
    out of its source for the backward one. An arc *reads* the state that it comes from in that direction.
    It reads `states + q` in place of q where both ends have one label, since a token follows itself only
    through a blank.
    """

    first_state: Tensor
    """[batch + 1]."""
    label: Tensor
    """[states]."""
    most_arcs: Tensor
    """[batch · 2]: the longest list of arcs that a state of each graph has, in each direction."""
    first_listed: Tensor
    """[2 · states + 1]: where each state's list begins, forward and then backward."""
    listed_arc: Tensor
    """[2 · arcs]: the arcs' indices, as listed."""
    listed_read: Tensor
    """[2 · arcs]: what each reads."""
    arc_read: Tensor
    """[arcs]: what each arc reads in the forward direction, in the arcs' own order."""
    arc_target: Tensor
    """[arcs]."""
    arc_row: Tensor
    """[arcs]: each arc's utterance."""


class PackedGraphs(NamedTuple):
    values: Tensor
    """The `GraphTables` end to end, in int32, so that they go to the device in one copy."""
    sizes: np.ndarray

    def tables(self, device: torch.device) -> GraphTables:
        return GraphTables(*self.values.to(device, non_blocking=True).split(self.sizes.tolist()))


def pack_graphs(graphs: TokenGraphs) -> PackedGraphs:
    batch = len(graphs.first_state) - 1
    first_state = graphs.first_state + np.arange(batch + 1)
    label = np.insert(graphs.label, graphs.first_state[1:], 0)
    states = len(label)

    row = np.repeat(np.arange(batch), np.diff(graphs.first_arc))
    source = first_state[row] + graphs.source
    target = np.where(graphs.target < 0, first_state[row + 1] - 1, first_state[row] + graphs.target)
    through_blank = np.where(label[source] == label[target], states, 0)

    owner = np.concatenate([target, states + source])
    read = np.concatenate([source + through_blank, target + through_blank])
    order = np.argsort(owner, kind="stable")
    first_listed = group_starts(owner, 2 * states)
    list_lengths = np.diff(first_listed).reshape(2, states)
    most_arcs = np.maximum.reduceat(list_lengths, first_state[:-1], axis=1)
    arcs = np.tile(np.arange(len(row)), 2)

    tables = [first_state, label, most_arcs.T.ravel(), first_listed, arcs[order], read[order]]
    tables += [read[: len(row)], target, row]
    values = np.concatenate(tables).astype(np.int32)
    return PackedGraphs(torch.from_numpy(values), np.array([len(table) for table in tables]))
