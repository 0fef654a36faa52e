"""How loops are compiled, by numba."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numba

inline = numba.njit(forceinline=True, error_model="numpy")
"""For what kernels call."""
_compile = functools.partial(numba.njit, nogil=True, error_model="numpy")
_log = logging.getLogger(__name__)


@functools.cache
def _warn_once() -> None:
    _log.warning(
        "neither asrkit's folder nor ~/.cache can be written, so its loops are compiled on every start. "
        "Set NUMBA_CACHE_DIR to a folder that can."
    )


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, once for a machine. Several threads can run it."""
    try:
        return _compile(function, cache=True)
    except RuntimeError:  # numba has found no folder that it can write
        _warn_once()
        return _compile(function)
