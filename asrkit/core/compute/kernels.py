"""Compiling loops with numba, and caching the machine code on disk."""

import atexit
import functools
import inspect
import logging
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numba

inline = numba.njit(forceinline=True, error_model="numpy")
"""The decorator for functions that only kernels call."""
_cached = numba.njit(cache=True, nogil=True, error_model="numpy")
_log = logging.getLogger(__name__)


def _can_be_compiled_in(value: object) -> bool:
    """Return whether `value` is a module, a numba function or a NamedTuple class."""
    is_named_tuple = isinstance(value, type) and issubclass(value, tuple)
    return is_named_tuple or inspect.ismodule(value) or type(value).__module__.startswith("numba.")


@functools.cache
def _source_checksum(module: ModuleType) -> int:
    """Return a checksum of `module` and of the modules in its package whose kernels or types it imports."""
    package = module.__name__.partition(".")[0]
    sources = [module]
    checksum = 0
    for source in sources:  # the list grows during the loop
        with open(inspect.getfile(source), "rb") as stream:
            checksum = zlib.crc32(stream.read(), checksum)
        for value in filter(_can_be_compiled_in, vars(source).values()):
            name = value.__name__ if inspect.ismodule(value) else value.__module__
            if name.partition(".")[0] == package and sys.modules[name] not in sources:
                sources.append(sys.modules[name])
    return checksum


def _cache_in_temporary_folder() -> None:
    """Point numba's cache at a new temporary folder. The folder is private, because the cache holds code."""
    _log.warning(
        "neither asrkit's folder nor ~/.cache is writable, so numba compiles its kernels on every start. "
        "Set NUMBA_CACHE_DIR to a writable folder."
    )
    os.environ["NUMBA_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="asrkit-numba-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    numba.config.reload_config()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. The machine code is cached on disk, and releases the GIL."""
    # numba names the cache files after the function. It would miss a change in an imported kernel, and it
    # unpickles an outdated index before checking it, which fails if a type has been renamed since.
    function.__qualname__ += f"_{_source_checksum(sys.modules[function.__module__]):08x}"
    try:
        return _cached(function)
    except RuntimeError:  # numba has found no writable folder
        _cache_in_temporary_folder()
        return _cached(function)
