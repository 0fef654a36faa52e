# mypy: disable-error-code="no-untyped-def"
"""The transducer's kernels for float32 on a GPU. `plain.py` says what each function returns.

A program of the recursion walks all frames of one utterance in one direction, with a barrier after each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.fsa.gpu.triton_common import accumulate, kernel, log_add
from asrkit.fsa.transducer.plain import arc_posteriors, boundaries

_CELLS = 32
_CLASSES = 128
"""The tile of logits that a program holds at a time."""


@kernel
def normalize_kernel(logits, tokens, norms, cells, classes, CELLS: tl.constexpr, CLASSES: tl.constexpr):
    cell = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    used = tl.load(tokens + cell, cell < cells, -1) >= 0
    top = tl.full([CELLS], float("-inf"), tl.float32)
    total = tl.zeros([CELLS], tl.float32)
    start = 0
    while start < classes:
        column = start + tl.arange(0, CLASSES)
        exists = used[:, None] & (column < classes)[None, :]
        values = tl.load(logits + cell[:, None] * classes + column[None, :], exists, float("-inf"))
        top, total = accumulate(top, total, values)
        start += CLASSES
    tl.store(norms + cell, tl.where(total > 0, top + tl.log(tl.maximum(total, 1e-37)), float("nan")), used)


@kernel
def gradient_kernel(logits, norms, factors, grad, cells, classes, CELLS: tl.constexpr, CLASSES: tl.constexpr):
    cell = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    column = tl.program_id(1) * CLASSES + tl.arange(0, CLASSES)
    factor = tl.load(factors + cell, cell < cells, 0.0)
    norm = tl.load(norms + cell, factor != 0, 0.0)
    place = cell[:, None] * classes + column[None, :]
    exists = (cell < cells)[:, None] & (column < classes)[None, :]
    values = tl.load(logits + place, exists & (factor != 0)[:, None], float("-inf"))
    tl.store(grad + place, tl.exp(values - norm[:, None]) * factor[:, None], exists)


@kernel
def lattice_kernel(
    scores, frames, counts, alpha, beta, span, width, ARCS: tl.constexpr, TOKENS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    backward = tl.program_id(1)
    length = tl.load(frames + row)
    count = tl.load(counts + row)
    sums = alpha + row * (span + 1) * width
    if backward == 1:
        sums = beta + row * (span + 1) * width

    step = 0
    while step < length:
        t = tl.where(backward == 1, length - 1 - step, step + 1)
        start = 0
        while start <= count:
            u = start + tl.arange(0, TOKENS)
            total = tl.full([TOKENS], float("-inf"), tl.float64)
            for arc in tl.static_range(ARCS):
                # (s, v) is the arc's other end.
                s = tl.zeros_like(u) + t + (2 * backward - 1) * (1 + arc // 2)
                v = u + (2 * backward - 1) * (arc % 2)
                linked = (u <= count) & (v >= 0) & (v <= count) & (s >= 0) & (s <= length)
                source = (row * span + tl.minimum(s, t)) * width + tl.minimum(u, v)
                known = tl.load(sums + s * width + v, linked, float("-inf"))
                term = known + tl.load(scores + source * ARCS + arc, linked, 0.0)
                total = log_add(total, term) if arc else term
            tl.store(sums + t * width + u, total, u <= count)
            start += TOKENS
        tl.debug_barrier()
        step += 1


def normalize(logits: Tensor, tokens: Tensor) -> Tensor:
    cells, classes = logits.shape
    norms = logits.new_zeros(cells)
    normalize_kernel[(triton.cdiv(cells, _CELLS),)](logits, tokens, norms, cells, classes, _CELLS, _CLASSES)
    return norms


def logit_gradient(logits: Tensor, norms: Tensor, factors: Tensor) -> Tensor:
    cells, classes = logits.shape
    grad = torch.empty_like(logits)
    grid = (triton.cdiv(cells, _CELLS), triton.cdiv(classes, _CLASSES))
    gradient_kernel[grid](logits, norms, factors, grad, cells, classes, _CELLS, _CLASSES)
    return grad


def forward_backward(scores: Tensor, frames: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    batch, span, width, arcs = scores.shape
    alpha, beta = boundaries(scores, frames, counts)
    lattice_kernel[(batch, 2)](
        scores, frames, counts, alpha, beta, span, width, arcs, TOKENS=256, num_warps=8
    )
    totals = beta[:, 0, 0]
    return totals, arc_posteriors(scores, alpha, beta, totals)
