# mypy: disable-error-code="no-untyped-def"
"""Sums of float64 logarithms inside Triton kernels. Only differences pass through float32's exp and log."""

import triton
import triton.language as tl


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
