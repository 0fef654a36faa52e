"""The kinds of graph batch that a backend sums over, each with its factor in a loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Union

import numpy as np
import torch
from torch import Tensor

from asrkit.fsa.backoff import Backoff
from asrkit.fsa.cpu.simd import IMPOSSIBLE
from asrkit.fsa.packing import PackedGraphs
from asrkit.fsa.token_graphs import TokenGraphs
from asrkit.fsa.trellis import Trellis


class TokenGraphTerm(NamedTuple):
    """H∘graph for each of a batch of token graphs, with one weight an arc."""

    graphs: TokenGraphs
    weights: Tensor
    scale: float = 1.0
    packed: PackedGraphs | None = None
    """The same graphs for the GPU's kernels, if they were packed ahead."""


class BigramTerm(NamedTuple):
    """H∘P for a matrix of log P(column | row), shared by the batch."""

    weights: Tensor
    scale: float = 1.0
    backoff: Backoff | None = None
    """The same matrix as `find_backoff` gives it, which is quicker to multiply by."""


class TrellisTerm(NamedTuple):
    """One trellis an utterance, or a single one for all, with their arcs' weights end to end."""

    graphs: Sequence[Trellis]
    weights: Tensor
    scale: float = 1.0
    beam: float | None = None
    """Prune to this beam, on the CPU."""


Term = Union[TokenGraphTerm, BigramTerm, TrellisTerm]  # noqa: UP007 (evaluated on Python 3.9 too)


class Sums(NamedTuple):
    """The result of summing over the paths of one term."""

    totals: Tensor
    """The log total score of each utterance, in float64."""
    weight_grad: Callable[[Tensor], Tensor] | None = None
    """Maps a factor for each utterance to the gradient of Σ factor·total in the term's weights."""


def as_trellises(term: TokenGraphTerm) -> TrellisTerm:
    """Return the same sum in the form that the general kernels take."""
    graphs = [term.graphs.trellis(row) for row in range(len(term.graphs.first_arc) - 1)]
    origin = np.concatenate(
        [
            np.where(graph.origin < 0, -1, graph.origin + first)
            for graph, first in zip(graphs, term.graphs.first_arc)
        ]
    )
    index = torch.from_numpy(origin).to(term.weights.device, non_blocking=True)
    return TrellisTerm(graphs, torch.cat([term.weights, term.weights.new_zeros(1)])[index], term.scale)


def per_arc(counts: Tensor, arcs: np.ndarray) -> Callable[[Tensor], Tensor]:
    """Return `Sums.weight_grad` for expected counts laid end to end, `arcs[i]` of them for utterance i."""

    def weight_grad(factors: Tensor) -> Tensor:
        row = torch.from_numpy(np.repeat(np.arange(len(arcs)), arcs)).to(counts.device, non_blocking=True)
        return counts * factors[row]

    return weight_grad


def mask_invalid(x: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` with -inf in place of NaN, +inf and impossible values, and which utterances had NaN or +inf."""
    finite_or_less = x < torch.inf
    within = torch.arange(x.shape[1], device=x.device) < frames[:, None]
    invalid = (~finite_or_less.all(2) & within).any(1)
    return x.detach().masked_fill(~(finite_or_less & (x > IMPOSSIBLE)), -torch.inf), invalid
