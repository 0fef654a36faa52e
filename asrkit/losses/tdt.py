"""The loss of the token-and-duration transducer (TDT; Xu et al. 2023).

In cell (t, u) the joiner gives a softmax over the tokens and another over the durations. A token with duration d leads
to (t + d, u + 1), and blank with d > 0 leads to (t + d, u). A path ends with a blank that leads to (frames, tokens).

Nearly all of the work is the product that normalises a cell's tokens, and few cells need it. A softmax over blank and
the transcript's own tokens is cheap, and is an upper bound on each arc. The cells that are occupied under these bounds
get their true scores, and the lattice is summed again, until the cells that still have bounds hold a share δ of the
total that is below the precision of the product. The true total is then between 1 − δ and 1 times the one found.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from asrkit.fsa.checks import check_room, check_targets, lengths_within, whole_numbers
from asrkit.fsa.transducer.sums import arc_scores
from asrkit.losses.transducer import next_tokens, total_by_diagonals

_MOST_ROUNDS = 16
"""After so many rounds, all cells that are left get their true scores."""


@dataclass(frozen=True)
class _Batch:
    """All that the loss needs but the differentiable tensors.

    A cell's *scores* are the log probabilities of blank, of the next token and of each duration.
    """

    frames: np.ndarray
    counts: np.ndarray
    next_tokens: Tensor
    """[batch, tokens + 1], on the host."""
    blank: int
    durations: list[int]
    activation: Callable[[Tensor], Tensor]
    sigma: float
    omega: float
    dtype: torch.dtype
    """The type of the output layer's product."""

    def split_layer(self, weight: Tensor, bias: Tensor) -> list[Tensor]:
        """Return the weight and bias of the tokens, and those of the durations, in the product's type."""
        parts = slice(-len(self.durations)), slice(-len(self.durations), None)
        return [each.detach()[part].to(self.dtype) for part in parts for each in (weight, bias)]

    def scores(self, sums: Tensor, layer: Sequence[Tensor], tokens: Tensor, blank: int) -> Tensor:
        """Return [..., 2 + durations] for the cells whose joiner inputs are `sums`, [..., width]."""
        hidden = self.activation(sums).to(self.dtype)
        arcs = arc_scores(F.linear(hidden, *layer[:2]), tokens, blank)
        return torch.cat([arcs, F.linear(hidden, *layer[2:]).log_softmax(-1, dtype=arcs.dtype)], -1)


def _cells_a_chunk(numbers_a_cell: int, device: torch.device) -> int:
    """A CPU's chunk stays in its cache, and a GPU's is worth its launches."""
    return max(1, (2**22 if device.type == "cpu" else 2**26) // numbers_a_cell)


def _upper_bounds(batch: _Batch, encoded: Tensor, predicted: Tensor, layer: Sequence[Tensor]) -> Tensor:
    """Return [batch, frames, tokens + 1, 2 + durations], with each softmax over the transcript's tokens and blank."""
    shape = (*encoded.shape[:2], predicted.shape[1], 2 + len(batch.durations))
    bounds = encoded.new_full(shape, -torch.inf, dtype=torch.promote_types(batch.dtype, torch.float32))
    for row, (frames, count) in enumerate(zip(batch.frames, batch.counts)):
        classes, places = batch.next_tokens[row, : count + 1].unique(return_inverse=True)
        blank = int(places[-1])
        classes, places = (each.to(encoded.device, non_blocking=True) for each in (classes, places))
        few = [layer[0][classes], layer[1][classes], *layer[2:]]
        step = _cells_a_chunk((count + 1) * (4 * encoded.shape[2] + len(classes)), encoded.device)
        for start in range(0, frames, step):
            chunk = slice(start, min(start + step, frames))
            sums = encoded[row, chunk, None] + predicted[row, : count + 1]
            bounds[row, chunk, : count + 1] = batch.scores(sums, few, places.expand(len(sums), -1), blank)
    return bounds


def _sum_paths(
    batch: _Batch, scores: Tensor, frames: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mixed log totals, their gradient like `scores`, and each cell's occupancy in either lattice."""
    totals = scores.new_zeros(len(scores))
    grad = torch.zeros_like(scores)
    occupancy = torch.zeros_like(scores[..., 0])
    if batch.omega < 1:
        blank, token = (scores[..., :2] - batch.sigma).unbind(3)
        frames_left = (frames[:, None] - torch.arange(scores.shape[1], device=scores.device))[:, :, None]
        arcs = scores.new_full((*blank.shape, 2 * max(batch.durations) + 2), -torch.inf)
        for column, d in enumerate(batch.durations, 2):
            arcs[..., 2 * d + 1] = (token + scores[..., column]).masked_fill_(frames_left <= d, -torch.inf)
            if d:
                arcs[..., 2 * d - 2] = blank + scores[..., column]
        totals, posteriors = total_by_diagonals(arcs, frames, counts)
        for column, d in enumerate(batch.durations, 2):
            grad[..., 1] += posteriors[..., 2 * d + 1]
            grad[..., column] = posteriors[..., 2 * d + 1]
            if d:
                grad[..., 0] += posteriors[..., 2 * d - 2]
                grad[..., column] += posteriors[..., 2 * d - 2]
        occupancy = grad[..., 0] + grad[..., 1]
        totals = totals * (1 - batch.omega)
        grad *= 1 - batch.omega
    if batch.omega > 0:
        plain_totals, posteriors = total_by_diagonals(scores[..., :2], frames, counts)
        occupancy = occupancy.maximum(posteriors[..., 0] + posteriors[..., 1])
        totals = totals + batch.omega * plain_totals
        grad[..., :2] += batch.omega * posteriors
    return totals, grad, occupancy.masked_fill_(~totals.isfinite()[:, None, None], 0)


class _Total(torch.autograd.Function):
    """Holds the logits of one chunk of cells at a time, and computes them again for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, batch: _Batch, encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        device = encoded.device
        frames, counts, tokens = (
            torch.as_tensor(each).to(device, non_blocking=True)
            for each in (batch.frames, batch.counts, batch.next_tokens)
        )
        layer = batch.split_layer(weight, bias)
        scores = _upper_bounds(batch, encoded, predicted, layer)
        is_bound = scores[..., 0] > -torch.inf
        # All cells of an utterance that are below this are together below the product's precision.
        negligible = (torch.finfo(batch.dtype).eps / (frames * (counts + 1)))[:, None, None]
        for rounds in itertools.count():
            totals, grad, occupancy = _sum_paths(batch, scores, frames, counts)
            is_occupied = occupancy > negligible
            cells = (is_bound & is_occupied).nonzero()
            if len(cells) == 0:
                break
            if rounds == _MOST_ROUNDS:
                cells = is_bound.nonzero()
            for chunk in cells.split(_cells_a_chunk(len(weight), device)):
                row, t, u = chunk.unbind(1)
                sums = encoded[row, t] + predicted[row, u]
                scores[row, t, u] = batch.scores(sums, layer, tokens[row, u], batch.blank)
                is_bound[row, t, u] = False
        cells = is_occupied.nonzero()
        ctx.batch = batch
        ctx.save_for_backward(encoded, predicted, tokens, cells, grad[cells.unbind(1)], *layer)
        return totals

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        encoded, predicted, tokens, cells, score_grads, *layer = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad[3:] * 2
        layer = [each.detach().requires_grad_(needed) for each, needed in zip(layer, needs_grad)]
        learnt = [each for each in layer if each.requires_grad]
        encoded_grad, predicted_grad, *layer_grads = (
            torch.zeros_like(each, dtype=upstream.dtype) for each in (encoded, predicted, *learnt)
        )
        size = _cells_a_chunk(len(layer[0]), encoded.device)
        for start in range(0, len(cells), size):
            row, t, u = cells[start : start + size].unbind(1)
            sums = (encoded[row, t] + predicted[row, u]).requires_grad_()
            with torch.enable_grad(), torch.autocast(encoded.device.type, enabled=False):
                scores = ctx.batch.scores(sums, layer, tokens[row, u], ctx.batch.blank)
                outer = score_grads[start : start + size] * upstream[row, None]
                sums_grad, *grads = torch.autograd.grad(scores, [sums, *learnt], outer)
            sums_grad = sums_grad.to(upstream.dtype)
            encoded_grad.flatten(0, 1).index_add_(0, row * encoded.shape[1] + t, sums_grad)
            predicted_grad.flatten(0, 1).index_add_(0, row * predicted.shape[1] + u, sums_grad)
            for total, grad in zip(layer_grads, grads):
                total += grad
        half = len(learnt) // 2
        joined = map(torch.cat, zip(layer_grads[:half], layer_grads[half:]))
        return (
            None,
            encoded_grad,
            predicted_grad,
            *(next(joined) if needed else None for needed in needs_grad[:2]),
        )


def _check_joiner(encoded: Tensor, predicted: Tensor, output: nn.Linear, durations: list[int]) -> None:
    for name, tensor, axis in (("encoded", encoded, "frames"), ("predicted", predicted, "tokens + 1")):
        if tensor.dim() != 3 or (len(tensor), tensor.shape[2]) != (len(encoded), output.in_features):
            expected = f"[{len(encoded)}, {axis}, {output.in_features}]"
            raise ValueError(f"{name} must have shape {expected}, not {list(tensor.shape)}")
    if not any(durations) or min(durations) < 0 or len(set(durations)) < len(durations):
        raise ValueError(
            f"durations must be distinct numbers of frames, one of them above 0, not {durations}"
        )


def tdt_loss(
    encoded: Tensor,
    predicted: Tensor,
    output: nn.Linear,
    lengths: Tensor | Sequence[int],
    targets: Sequence[Sequence[int]],
    *,
    durations: Sequence[int] = (0, 1, 2, 3, 4),
    blank: int | None = None,
    activation: Callable[[Tensor], Tensor] = torch.relu,
    sigma: float = 0.0,
    omega: float = 0.0,
) -> Tensor:
    """Return −log P(target) for each utterance, summed over all alignments and durations.

    The logits of cell (t, u) are `output(activation(encoded[:, t] + predicted[:, u]))`. They are never held whole.
    Under autocast the product runs in its type, and the sums in float32.

    Args:
        encoded: [batch, frames, width].
        predicted: [batch, tokens + 1, width].
        output: has a row for each class, and then one for each duration. Only its weight and bias are used.
        lengths: [batch]. What lies past a length, or past a target's end, is never read.
        targets: the token ids of each utterance.
        durations: in frames.
        blank: its class; by default the last.
        activation: must have no parameters and no randomness.
        sigma: is subtracted from every arc's log probability, which favours long durations.
        omega: the share of the plain transducer loss over the same classes, which has no `sigma`.

    A target without a path gets inf, and an utterance with NaN among its inputs gets NaN; both have a zero gradient.

    >>> output = nn.Linear(1, 2 + 2, bias=False)  # a token and blank, and two durations
    >>> x = torch.zeros(1, 2, 1)
    >>> tdt_loss(x, x, output, [2], [[]], durations=[1, 2]).neg().exp().item()  # one blank of 2 frames, or two of 1
    0.3125
    """
    steps = whole_numbers(durations, "durations").tolist()
    _check_joiner(encoded, predicted, output, steps)
    classes = output.out_features - len(steps)
    blank = classes - 1 if blank is None else blank
    if not 0 <= blank < classes:
        raise ValueError(
            f"blank is {blank}, but output has {classes} classes before its {len(steps)} durations"
        )
    if not 0 <= omega <= 1:
        raise ValueError(f"omega must be between 0 and 1, not {omega}")
    frames = lengths_within(lengths, encoded, "encoded")
    tokens, counts = check_targets(targets, len(encoded), classes, "encoded", blank)
    if len(encoded) == 0:
        return encoded.sum((1, 2))
    check_room(counts, predicted.shape[1], "predicted")

    device_type = encoded.device.type
    dtype = F.linear(output.weight[:0], output.weight[:1]).dtype  # autocast's, if it is on
    padded = next_tokens(tokens, counts, predicted.shape[1], blank)
    batch = _Batch(frames, counts, padded, blank, steps, activation, sigma, omega, dtype)
    bias = output.weight.new_zeros(output.out_features) if output.bias is None else output.bias
    with torch.autocast(device_type, enabled=False):
        totals = _Total.apply(batch, encoded.contiguous(), predicted.contiguous(), output.weight, bias)
    is_empty = torch.from_numpy(frames == 0).to(totals.device, non_blocking=True)
    return -totals.masked_fill(is_empty, -torch.inf)  # without a frame there is no final blank
