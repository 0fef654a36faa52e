"""Total scores, posteriors and best paths of a network's output through acceptors.

All functions take the same arguments:

- `graphs`: one `Fsa` an utterance. Repeat one object to share it, which is faster.
- `log_probs`: [batch, frames, classes], any floating type; it need not be normalised.
- `lengths`: [batch], on any device. What lies past a length is never read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.core.kernels import for_each
from asrkit.fsa.acceptor import Fsa
from asrkit.fsa.checks import check_batch_size, check_lengths, check_log_weights
from asrkit.fsa.cpu import viterbi
from asrkit.fsa.path_sum import path_sum
from asrkit.fsa.terms import TrellisTerm


class BestPath(NamedTuple):
    score: Tensor
    """The sum of the path's arc scores and outputs, differentiable in both; -inf if there is no path."""
    labels: Tensor
    """The label of each frame; empty if there is no path."""
    arcs: Tensor
    """The index of each frame's arc, then that of the arc into the final state."""


def _check(graphs: Sequence[Fsa], log_probs: Tensor, lengths: Tensor | Sequence[int]) -> np.ndarray:
    frames = check_lengths(log_probs, lengths)
    if not isinstance(graphs, Sequence):
        raise ValueError("graphs must be a sequence with one Fsa an utterance, such as [graph] * batch")
    check_batch_size("graphs", len(graphs), len(frames))
    for row, graph in enumerate(graphs):
        if not isinstance(graph, Fsa):
            raise ValueError(f"graphs[{row}] must be an Fsa, not {type(graph).__name__}")
        label = graph.labels.max(initial=0)
        if label >= log_probs.shape[2]:
            raise ValueError(
                f"graphs[{row}] has label {label}, but log_probs has {log_probs.shape[2]} classes"
            )
        check_log_weights(f"graphs[{row}].scores", graph.scores)
    return frames


def total_scores(graphs: Sequence[Fsa], log_probs: Tensor, lengths: Tensor | Sequence[int]) -> Tensor:
    """Return, as [batch], the log of the summed probability of all paths as long as the utterance.

    It is exact, and differentiable in `log_probs` and in each graph's scores. An utterance with no
    path gets -inf, and one with NaN or +inf among its frames gets NaN; both have a zero gradient.

    >>> either = Fsa.from_str("0 0 0\\n0 0 1\\n0 1 -1\\n1")
    >>> total_scores([either], torch.zeros(1, 3, 2), [3]).exp()
    tensor([8.])
    """
    frames = _check(graphs, log_probs, lengths)
    distinct = graphs[:1] if all(graph is graphs[0] for graph in graphs) else graphs
    trellises = [graph._trellis() for graph in distinct]
    weights = [
        trellis.arc_weights(graph.scores).to(log_probs.device) for trellis, graph in zip(trellises, distinct)
    ]
    term = TrellisTerm(trellises, torch.cat(weights) if weights else torch.empty(0))
    totals, _ = path_sum([term], log_probs, frames, no_path=-torch.inf)
    return totals


def label_posteriors(graphs: Sequence[Fsa], log_probs: Tensor, lengths: Tensor | Sequence[int]) -> Tensor:
    """Return, as [batch, frames, classes], the probability that each frame reads each label.

    This is the gradient of `total_scores` in `log_probs`, and is not itself differentiable.
    """
    _check(graphs, log_probs, lengths)
    with torch.inference_mode(False), torch.enable_grad():
        fixed = {id(graph): graph.with_scores(graph.scores.detach().clone()) for graph in graphs}
        dtype = torch.promote_types(log_probs.dtype, torch.float32)
        leaf = log_probs.detach().to(dtype, copy=True).requires_grad_()
        totals = total_scores([fixed[id(graph)] for graph in graphs], leaf, lengths)
        (posteriors,) = torch.autograd.grad(totals.sum(), leaf)
        return posteriors


def arc_posteriors(graphs: Sequence[Fsa], log_probs: Tensor, lengths: Tensor | Sequence[int]) -> list[Tensor]:
    """Return, for each utterance, how many times each arc of its graph is expected to be taken.

    This is the gradient of `total_scores` in the arcs' scores, and is not itself differentiable.
    """
    if not len(_check(graphs, log_probs, lengths)):
        return []
    with torch.inference_mode(False), torch.enable_grad():
        own = [graph.with_scores(graph.scores.detach().clone().requires_grad_()) for graph in graphs]
        total = total_scores(own, log_probs.detach().clone(), lengths).sum()
        return list(torch.autograd.grad(total, [graph.scores for graph in own]))


def best_paths(graphs: Sequence[Fsa], log_probs: Tensor, lengths: Tensor | Sequence[int]) -> list[BestPath]:
    """Return each utterance's best path. The search runs on the CPU, wherever the tensors are.

    >>> either = Fsa.from_str("0 0 0\\n0 0 1\\n0 1 -1\\n1")
    >>> best_paths([either], torch.tensor([[[-1.0, -2.0], [-3.0, -0.5]]]), [2])[0].labels
    tensor([0, 1])
    """
    frames = _check(graphs, log_probs, lengths)
    log_probs = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
    x = log_probs.detach().cpu().contiguous().numpy()
    scores = [graph.scores.detach().cpu().double().contiguous().numpy() for graph in graphs]
    found = [np.empty(0, np.int64)] * len(graphs)
    invalid = [not (x[row, :length] < np.inf).all() for row, length in enumerate(frames)]

    def search(row: int) -> None:
        if not invalid[row]:
            graph = graphs[row]
            found[row] = viterbi.best_path(
                x[row, : frames[row]], *graph._dense_states(), graph.labels, scores[row]
            )

    for_each(search, range(len(graphs)))
    paths = []
    for row, (graph, indices) in enumerate(zip(graphs, found)):
        arcs = torch.from_numpy(indices).to(log_probs.device)
        labels = torch.from_numpy(graph.labels[indices[:-1]]).to(log_probs.device)
        acoustic_score = log_probs[row].gather(1, labels[:, None]).sum()
        score = acoustic_score + graph.scores.to(log_probs.device)[arcs].sum()
        if not len(arcs):
            score = score + (torch.nan if invalid[row] else -torch.inf)
        paths.append(BestPath(score, labels, arcs))
    return paths
