"""Compiling loops with numba, and running them on torch's threads."""

import atexit
import ctypes
import functools
import inspect
import logging
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numba

from asrkit.core.machine import num_threads

T = TypeVar("T")
_OpenMpCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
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
        checksum = zlib.crc32(Path(inspect.getfile(source)).read_bytes(), checksum)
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


@functools.cache
def _openmp_parallel() -> Any:
    """Return the function that runs a callback on each of torch's OpenMP threads, or None."""
    import torch

    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        function = library.GOMP_parallel
    except (OSError, AttributeError):
        return None
    function.argtypes = [_OpenMpCallback, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    function.restype = None
    return function


def for_each(job: Callable[[T], object], items: Sequence[T]) -> None:
    """Call `job`, which should release the GIL, on every item, using `num_threads()` threads.

    After each operation, torch's OpenMP threads spin for some milliseconds, which is longer than a whole loss
    takes. A second thread pool would get only half of the cores, so the jobs run on torch's threads if it has any.
    """
    threads = num_threads()
    if threads == 1 or len(items) <= 1:
        for item in items:
            job(item)
        return
    parallel = _openmp_parallel() if "torch" in sys.modules else None
    if parallel is None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(job, items))
        return
    pending = iter(list(items))
    errors: list[BaseException] = []

    def work(_: object) -> None:
        try:
            for item in pending:
                if errors:  # Ctrl-C reaches only the main thread, and must stop the others too
                    return
                job(item)
        except BaseException as error:  # nothing can be raised through the C frames above
            errors.append(error)

    parallel(_OpenMpCallback(work), None, threads, 0)
    if errors:
        raise errors[0]
