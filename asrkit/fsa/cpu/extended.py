"""Scalar arithmetic on numbers held as m·2^e, with e a float of its own.

Such a number neither underflows nor overflows, like a logarithm, but sums need no exp or log: the
terms are shifted to the largest exponent. Zero is any mantissa with a hugely negative exponent.
"""

from __future__ import annotations

import math

import numpy as np

from asrkit.core.compute.kernels import inline
from asrkit.fsa.cpu.simd import IMPOSSIBLE, ZERO_EXPONENT

_LOG_2 = math.log(2)
_HALVES = np.append(0.5 ** np.arange(127), 0.0)


@inline
def from_log(x: float) -> tuple[float, float]:
    if not x > IMPOSSIBLE:
        return 1.0, ZERO_EXPONENT
    e = np.floor(x / _LOG_2)
    return math.exp(x - e * _LOG_2), e


@inline
def to_log(m: float, e: float) -> float:
    return math.log(m) + e * _LOG_2 if m > 0 and e > 0.1 * ZERO_EXPONENT else -math.inf


@inline
def shift_down(by: float) -> float:
    """Return 2^−by for a whole number `by` ≥ 0, or zero from 127 on."""
    return _HALVES[np.uint32(np.int32(by if 0 <= by < 127 else 127)) & np.uint32(127)]


@inline
def normalise(m: float, e: float) -> tuple[float, float]:
    """Return the same number with its mantissa in [1, 2)."""
    if m == 0:
        return 1.0, ZERO_EXPONENT
    bits = np.float64(m).view(np.int64)
    mantissa = np.int64(bits & 0x000FFFFFFFFFFFFF | 0x3FF0000000000000).view(np.float64)
    exponent = (bits >> 52) - 1023
    return mantissa, e + exponent
