"""Triton kernels that are compiled once, whatever the batch."""

import inspect
from collections.abc import Callable
from typing import Any

import triton


def kernel(function: Callable[..., None]) -> Any:
    """Return `function` as a kernel that is specialised on its constants alone, which have names in capitals.

    Left to itself, Triton compiles again whenever an integer becomes 1 or a multiple of 16, and whenever an
    address changes its alignment.
    """
    variables = [name for name in inspect.signature(function).parameters if not name.isupper()]
    return triton.jit(function, do_not_specialize=variables, do_not_specialize_on_alignment=variables)
