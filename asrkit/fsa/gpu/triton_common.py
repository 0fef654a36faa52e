# mypy: disable-error-code="no-untyped-def"
"""What all Triton kernels of the graph losses use: their decorator, sums in the log domain, and the input check.

Logarithms are float64. Only their differences pass through float32's exp and log.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.fsa.cpu.simd import IMPOSSIBLE


def kernel(function: Callable[..., None]) -> Any:
    """Return `function` as a kernel that is specialised on its constants alone, which have names in capitals.

    Left to itself, Triton compiles again whenever an integer becomes 1 or a multiple of 16, and whenever an
    address changes its alignment.
    """
    variables = [name for name in inspect.signature(function).parameters if not name.isupper()]
    return triton.jit(function, do_not_specialize=variables, do_not_specialize_on_alignment=variables)


@triton.jit
def exp32(x):
    return tl.exp(x.to(tl.float32))


@triton.jit
def finite_or_zero(top):
    """Return what can be subtracted from terms whose largest is `top`, without making NaN."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def to_log(top, total):
    """Return log(total · exp(top)); `total` is zero only where `top` is -inf."""
    return top + tl.log(tl.maximum(total, 1e-37)).to(tl.float64)


@triton.jit
def log_add(a, b):
    top = tl.maximum(a, b)
    return top + tl.log(1 + exp32(tl.minimum(a, b) - finite_or_zero(top))).to(tl.float64)


@triton.jit
def accumulate(top, total, terms):
    """Add `terms`, along their last axis, to a running sum total · exp(top), and return the new pair."""
    new = tl.maximum(top, tl.max(terms, -1))
    shift = finite_or_zero(new)
    return new, total * exp32(top - shift) + tl.sum(exp32(terms - tl.expand_dims(shift, -1)), -1)


@triton.jit
def normaliser(total):
    """Return log Z, or +inf if there is no path, which makes every posterior zero."""
    return tl.where(total == float("-inf"), float("inf"), total)


@kernel
def masking_kernel(x, frames, clean, invalid, impossible, span, classes, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    first = row * span * classes
    last = first + tl.load(frames + row) * classes
    faults = tl.zeros([TILE], tl.int32)
    while first < last:
        at = first + tl.arange(0, TILE)
        values = tl.load(x + at, at < last, 0.0)
        finite_or_less = values < float("inf")
        tl.store(
            clean + at, tl.where(finite_or_less & (values > impossible), values, float("-inf")), at < last
        )
        faults = tl.where(finite_or_less, faults, 1)
        first += TILE
    tl.store(invalid + row, tl.max(faults) > 0)


def mask_invalid(x: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Do `terms.mask_invalid` in one launch. Padding is left unwritten, since no kernel reads it."""
    batch, span, classes = x.shape
    clean = torch.empty_like(x)
    invalid = x.new_empty(batch, dtype=torch.bool)
    masking_kernel[(batch,)](
        x.detach(), frames, clean, invalid, IMPOSSIBLE, span, classes, TILE=4096, num_warps=16
    )
    return clean, invalid
