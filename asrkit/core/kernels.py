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
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from asrkit.core.machine import num_threads

T = TypeVar("T")
_OpenMpCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
inline = numba.njit(forceinline=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
"""The decorator for inner loops that only kernels call. They may not allocate, so numba counts no references to
their arrays: that takes two atomic operations for each array in each call."""
subroutine = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""For other functions that only kernels call. They may allocate if their kernel may, and LLVM decides on inlining."""
_log = logging.getLogger(__name__)


@functools.cache
def _say_compiling() -> None:
    _log.info("compiling asrkit's loops for this processor; later runs read them from a cache")


class _Cache(FunctionCache):
    """numba's cache on disk. Its own version first imports numba's whole compiler, which takes 0.4 s.

    Of the compiler's symbols, cached code needs only the runtime's, unless it hashes strings. No kernel may do that.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        compiled = self._load_overload(signature, context)
        if compiled is None:
            _say_compiling()
        return compiled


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


def kernel(function: Callable[..., Any], allocates: bool = True) -> Any:
    """Compile a function that Python calls. The machine code is cached on disk, and releases the GIL.

    Unless it `allocates` arrays or lists, it and its subroutines count no references, so they compile sooner.
    """
    # numba names the cache files after the function. It would miss a change in an imported kernel, and it
    # unpickles an outdated index before checking it, which fails if a type has been renamed since.
    function.__qualname__ += f"_{_source_checksum(sys.modules[function.__module__]):08x}"
    compiled = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=allocates)
    try:
        compiled._cache = _Cache(function)
    except RuntimeError:  # numba has found no writable folder
        _cache_in_temporary_folder()
        compiled._cache = _Cache(function)
    return compiled


in_place_kernel = functools.partial(kernel, allocates=False)


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """In a kernel, start to read `array[index]` into the processor's cache. The index may be out of range."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        offset = context.cast(builder, arguments[1], index, numba.intp)
        address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # a read of data, for all levels

    return numba.void(array, index), emit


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
