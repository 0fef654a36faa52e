"""P∘graph: giving a batch of token graphs the weights of a token language model."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from asrkit.core.kernels import kernel
from asrkit.fsa.token_graphs import TokenGraphs
from asrkit.fsa.token_lm import TokenLm


def bigram_entries(graphs: TokenGraphs, classes: int) -> Tensor:
    """Return where each arc's weight lies in a flattened matrix of log P(column | row), [arcs]."""
    before, after = graphs.token_pairs()
    return torch.from_numpy(before * classes + after)


def bigram_weights(graphs: TokenGraphs, bigram: Tensor) -> Tensor:
    """Return the log weight that a matrix of log P(column | row) gives each arc, differentiably."""
    return bigram.take(bigram_entries(graphs, len(bigram)).to(bigram.device, non_blocking=True))


@kernel
def _intersect(graphs: Any, lm: Any) -> Any:
    """Return the arrays of a `TokenGraphs` and its weights. Each state is a pair of a graph's state and one of P."""
    first_state, label, first_arc, source, target = graphs
    lm_first_arc, lm_label, lm_target, lm_weight, backoff, backoff_weight = lm
    new_first_state = np.zeros_like(first_state)
    new_first_arc = np.zeros_like(first_arc)
    labels = [0][:0]
    sources = [0][:0]
    targets = [0][:0]
    weights = [0.0][:0]
    for row in range(len(first_state) - 1):
        # The pairs that share a state of the graph form a chain, from `newest_pair` through `older_pair`.
        newest_pair = np.full(first_state[row + 1] - first_state[row], -1)
        newest_pair[0] = 0
        older_pair = [-1]
        lm_state_of_pair = [0]
        labels.append(0)

        for arc in range(first_arc[row], first_arc[row + 1]):
            state = target[arc]
            is_end = state < 0
            token = 0 if is_end else label[first_state[row] + state]
            pair = newest_pair[source[arc]]
            while pair >= 0:
                history = lm_state_of_pair[pair]
                backed_off = 0.0
                while history >= 0:
                    first = lm_first_arc[history]
                    last = lm_first_arc[history + 1]
                    lm_arc = first + np.searchsorted(lm_label[first:last], token)
                    while lm_arc < last and lm_label[lm_arc] == token:
                        next_pair = -1 if is_end else newest_pair[state]
                        while next_pair >= 0 and lm_state_of_pair[next_pair] != lm_target[lm_arc]:
                            next_pair = older_pair[next_pair]
                        if next_pair < 0 and not is_end:
                            next_pair = len(older_pair)
                            lm_state_of_pair.append(lm_target[lm_arc])
                            older_pair.append(newest_pair[state])
                            labels.append(token)
                            newest_pair[state] = next_pair

                        # Routes of back-off between the same two pairs become one arc.
                        weight = backed_off + lm_weight[lm_arc]
                        if (
                            len(sources) > new_first_arc[row]
                            and sources[-1] == pair
                            and targets[-1] == next_pair
                        ):
                            weights[-1] = np.logaddexp(weights[-1], weight)
                        else:
                            sources.append(pair)
                            targets.append(next_pair)
                            weights.append(weight)
                        lm_arc += 1
                    backed_off += backoff_weight[history]
                    history = backoff[history]
                pair = older_pair[pair]
        new_first_state[row + 1] = len(labels)
        new_first_arc[row + 1] = len(sources)
    arrays = (new_first_state, np.array(labels), new_first_arc, np.array(sources), np.array(targets))
    return arrays, np.array(weights)


def intersect(graphs: TokenGraphs, lm: TokenLm) -> tuple[TokenGraphs, Tensor]:
    """Return P∘graphs and its weights, with every back-off route kept, as the denominator keeps them.

    The arcs of `graphs` must be sorted by source and lead to later states.
    """
    lm_arrays = (lm.first_arc, lm.label, lm.target, lm.weight, lm.backoff, lm.backoff_weight)
    arrays, weights = _intersect(tuple(graphs), lm_arrays)
    return TokenGraphs(*arrays), torch.from_numpy(weights)
