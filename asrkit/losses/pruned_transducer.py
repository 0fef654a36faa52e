"""The pruned transducer loss (Kuang et al. 2022).

A simple joiner, which only adds the encoder's logits to the predictor's, is cheap on the whole lattice. Its
posteriors choose a window of a few tokens for each frame, and the real joiner is run on those cells alone.

A frame emits at most one token, as it does in the searches. k2 calls that form "modified".
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asrkit.fsa.transducer.sums import UNUSED, arc_scores, lattice_total

_TINY = 1e-30


class Lattices(NamedTuple):
    """The shape of a batch's lattices, on the device."""

    next_tokens: Tensor
    """[batch, tokens + 1], as `transducer.next_tokens` gives them."""
    frames: Tensor
    counts: Tensor
    """[batch] each: the number of frames and the number of tokens."""


def simple_loss(
    acoustic: Tensor, predictor: Tensor, lattices: Lattices, lm_share: float
) -> tuple[Tensor, Tensor]:
    """Return the loss, [batch], and the arcs' posteriors, [batch, frames, tokens + 1, 2].

    With a = `acoustic`, [batch, frames, classes], and l = `predictor`, [batch, tokens + 1, classes], class k in
    cell (t, u) scores (1 − lm_share) · log_softmax(a[t] + l[u])[k] + lm_share · log_softmax(l[u])[k].
    """
    with torch.autocast(acoustic.device.type, enabled=False):
        acoustic = acoustic.float().log_softmax(2)
        predictor = predictor.float().log_softmax(2)
        norms = (acoustic.exp() @ predictor.exp().transpose(1, 2) + _TINY).log()
        tokens = lattices.next_tokens.clamp(min=0)
        acoustic_token = acoustic.gather(2, tokens[:, None].expand_as(norms))
        predictor_token = predictor.gather(2, tokens[:, :, None]).transpose(1, 2)
        blank = (1 - lm_share) * (acoustic[:, :, :1] - norms) + predictor[:, None, :, 0]
        token = (1 - lm_share) * (acoustic_token - norms) + predictor_token
        totals, posteriors = lattice_total(torch.stack([blank, token], 3), lattices.frames, lattices.counts)
    return -totals, posteriors


def choose_windows(posteriors: Tensor, lattices: Lattices, window: int) -> Tensor:
    """Return the first cell of each frame's window, [batch, frames].

    Each window is placed to hold the most posterior mass, and then moved so that a path can pass through all of
    them: the first starts at cell 0, the last contains the last cell, and each starts at most one cell later than
    the one before.
    """
    mass_before = F.pad(posteriors.sum(3), [1, window - 1]).cumsum(2)
    first = (mass_before[:, :, window:] - mass_before[:, :, :-window]).argmax(2)

    t = torch.arange(posteriors.shape[1], device=posteriors.device)
    last = (lattices.counts[:, None] + 1 - window).clamp(min=0)
    frames_left = lattices.frames[:, None] - 1 - t
    first = first.maximum(last - frames_left).minimum(last).minimum(t)
    rising = first.cummax(1).values
    return t + (rising - t).cummin(1).values


def pruned_loss(
    joiner: Callable[[Tensor], Tensor],
    encoded: Tensor,
    predicted: Tensor,
    lattices: Lattices,
    first: Tensor,
    window: int,
) -> Tensor:
    """Return the loss over the paths that stay within the windows, [batch].

    Args:
        joiner: maps the sum of a frame of `encoded` and a row of `predicted` to logits.
        encoded: [batch, frames, size].
        predicted: [batch, tokens + 1, size].
        first: from `choose_windows`.
    """
    batch, span, _ = encoded.shape
    width = predicted.shape[1]
    window = min(window, width)
    cells = first[:, :, None] + torch.arange(window, device=first.device)  # [batch, frames, window]
    rows = (cells + width * torch.arange(batch, device=first.device)[:, None, None]).flatten()
    in_window = predicted.flatten(0, 1).index_select(0, rows).view(batch, span, window, -1)
    logits = joiner(in_window + encoded[:, :, None])

    tokens = lattices.next_tokens.flatten()[rows].view_as(cells)
    is_padding = torch.arange(span, device=first.device) >= lattices.frames[:, None]
    scores = arc_scores(logits, tokens.masked_fill(is_padding[:, :, None], UNUSED))
    everywhere = scores.new_full((batch, span, width, 2), -torch.inf)
    everywhere = everywhere.scatter(2, cells[..., None].expand_as(scores), scores)
    totals, _ = lattice_total(everywhere, lattices.frames, lattices.counts)
    return -totals
