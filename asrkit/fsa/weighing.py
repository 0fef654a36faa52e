"""P∘graph: giving a batch of token graphs the weights of a token language model."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from asrkit.core.compute.kernels import kernel
from asrkit.fsa.token_graphs import TokenGraphs
from asrkit.fsa.token_lm import TokenLm


def bigram_weights(graphs: TokenGraphs, bigram: Tensor) -> Tensor:
    """Return the log weight that a matrix of log P(column | row) gives each arc, differentiably."""
    before, after = graphs.token_pairs()
    return bigram.take(torch.from_numpy(before * len(bigram) + after).to(bigram.device, non_blocking=True))


@kernel
def _intersect(graphs: Any, lm: Any) -> Any:
    first_state, label, first_arc, source, target = graphs
    lm_first_arc, lm_label, lm_target, lm_weight, backoff, backoff_weight = lm
    new_first_state, new_first_arc = np.zeros_like(first_state), np.zeros_like(first_arc)
    labels, sources, targets, weights = [0][:0], [0][:0], [0][:0], [0.0][:0]
    for row in range(len(first_state) - 1):
        # The pairs that share a state of the graph form a chain, from `newest` through `older`.
        newest, lm_state, older = np.full(first_state[row + 1] - first_state[row], -1), [0], [-1]
        newest[0] = 0
        labels.append(0)
        for arc in range(first_arc[row], first_arc[row + 1]):
            q, pair = target[arc], newest[source[arc]]
            token = label[first_state[row] + q] if q >= 0 else 0
            while pair >= 0:
                history, factor = lm_state[pair], 0.0
                while history >= 0:
                    first, last = lm_first_arc[history], lm_first_arc[history + 1]
                    at = first + np.searchsorted(lm_label[first:last], token)
                    while at < last and lm_label[at] == token:
                        found = newest[q] if q >= 0 else -1
                        while found >= 0 and lm_state[found] != lm_target[at]:
                            found = older[found]
                        if found < 0 and q >= 0:
                            found = len(older)
                            lm_state.append(lm_target[at])
                            older.append(newest[q])
                            labels.append(token)
                            newest[q] = found
                        if len(sources) > new_first_arc[row] and sources[-1] == pair and targets[-1] == found:
                            weights[-1] = np.logaddexp(weights[-1], factor + lm_weight[at])
                        else:
                            sources.append(pair)
                            targets.append(found)
                            weights.append(factor + lm_weight[at])
                        at += 1
                    history, factor = backoff[history], factor + backoff_weight[history]
                pair = older[pair]
        new_first_state[row + 1], new_first_arc[row + 1] = len(labels), len(sources)
    return (new_first_state, np.array(labels), new_first_arc, np.array(sources), np.array(targets)), np.array(
        weights
    )


def intersect(graphs: TokenGraphs, lm: TokenLm) -> tuple[TokenGraphs, Tensor]:
    """Return P∘graphs and its weights, with every back-off route kept, as the denominator keeps them.

    The arcs of `graphs` must be sorted by source and lead to later states.
    """
    arrays, weights = _intersect(
        tuple(graphs), (lm.first_arc, lm.label, lm.target, lm.weight, lm.backoff, lm.backoff_weight)
    )
    return TokenGraphs(*arrays), torch.from_numpy(weights)
