"""Running kernels on torch's own threads.

After each operation torch's OpenMP workers spin for some milliseconds, longer than a whole loss
takes, so a second thread pool would get half of the cores. Jobs therefore run on that very team,
through OpenMP's entry point. Where torch is not loaded or has no OpenMP, they run on ordinary threads.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from asrkit.core.compute.machine import available_cores

T = TypeVar("T")
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def num_threads() -> int:
    """Return torch's number of threads. A program without torch gets OMP_NUM_THREADS, or one for each core."""
    if "torch" in sys.modules:
        return sys.modules["torch"].get_num_threads()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked)) if asked.isdecimal() else available_cores()


@functools.cache
def _openmp_parallel() -> Any:
    """Return the function that runs a callback on each of torch's OpenMP threads, or None."""
    import torch

    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        function = library.GOMP_parallel
    except (OSError, AttributeError):
        return None
    function.argtypes = [_Callback, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    function.restype = None
    return function


def for_each(job: Callable[[T], object], items: Sequence[T]) -> None:
    """Call `job`, which should release the GIL, on every item, using `num_threads()` threads."""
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

    parallel(_Callback(work), None, threads, 0)
    if errors:
        raise errors[0]
