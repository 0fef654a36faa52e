"""How loops are compiled, by numba."""

import atexit
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numba

inline = numba.njit(forceinline=True, error_model="numpy")
"""For what kernels call."""
_cached = numba.njit(cache=True, nogil=True, error_model="numpy")
_log = logging.getLogger(__name__)


def _cache_in_temporary_folder() -> None:
    """It serves this process, its workers and other libraries. It is private, since numba's cache is code."""
    _log.warning(
        "neither asrkit's folder nor ~/.cache can be written, so its loops are compiled on every start. "
        "Set NUMBA_CACHE_DIR to a folder that can."
    )
    os.environ["NUMBA_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="asrkit-numba-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    numba.config.reload_config()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, once for a machine. Several threads can run it."""
    try:
        return _cached(function)
    except RuntimeError:  # numba has found no folder that it can write
        _cache_in_temporary_folder()
        return _cached(function)
