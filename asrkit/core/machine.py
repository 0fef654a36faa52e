"""The machine's cores and memory, within the process's affinity mask and container, and sharing them out."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import multiprocessing
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, as_completed, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from asrkit.core.errors import AsrkitError

T = TypeVar("T")
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
"""Options of glibc's mallopt."""


def _cgroup_limit(name: str) -> list[str]:
    """Return the fields of one of the container's limits. The first is "max" if there is no limit."""
    try:
        return Path("/sys/fs/cgroup", name).read_text().split()
    except OSError:
        return ["max"]


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_limit("cpu.max")
    if quota[0] == "max":
        return cores
    microseconds, period = map(int, quota)
    return min(cores, math.ceil(microseconds / period))


def available_memory() -> int:
    """Return the machine's memory in bytes, or the container's if that is less."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _cgroup_limit("memory.max")[0]
    return total if limit == "max" else min(total, int(limit))


def faster_in_bfloat16(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """Return whether the CPU multiplies matrices faster in bfloat16 than in float32.

    An Intel CPU does so only with AMX, which a virtual machine may hide. Its AVX-512 is half as fast in bfloat16.
    """
    try:
        words = set(cpuinfo.read_text().split())
    except OSError:
        return False
    return "amx_bf16" in words or {"avx512_bf16", "AuthenticAMD"} <= words


@functools.cache
def _is_amd_with_avx512() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    words = set(cpuinfo.read_text().split()) if cpuinfo.is_file() else set()
    return {"AuthenticAMD", "avx512_bf16"} <= words and "amx_bf16" not in words


@contextmanager
def fast_float32_products() -> Iterator[None]:
    """Have oneDNN multiply torch's float32 matrices on an AMD CPU, where MKL leaves AVX-512 unused.

    torch's only switch for that is the permission to round the factors to bfloat16. oneDNN rounds only on a CPU with
    AMX, so here the products stay float32's. A setting of the caller's own is left as it is.
    """
    import torch

    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if products.fp32_precision != "none" or not _is_amd_with_avx512():
        yield
        return
    products.fp32_precision = "bf16"
    try:
        yield
    finally:
        products.fp32_precision = "none"


def resident_megabytes(peak: bool = False) -> float:
    """Return this process's resident memory, or with `peak` the most that it has had."""
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index("VmHWM:" if peak else "VmRSS:") + 1]) * 1024 / 1e6


def keep_freed_memory() -> None:
    """Ask glibc to reuse freed blocks. Otherwise every step's tensors go back to the kernel and fault in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)


def num_threads() -> int:
    """Return torch's number of threads. A program without torch gets OMP_NUM_THREADS, or one for each core."""
    if "torch" in sys.modules:
        return sys.modules["torch"].get_num_threads()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked)) if asked.isdecimal() else available_cores()


def set_num_threads(count: int | None) -> None:
    """Make every runtime use this many threads, whether it is loaded already or later. None changes nothing."""
    if count is None:
        return
    from threadpoolctl import threadpool_limits

    for library in ("OMP", "MKL", "OPENBLAS"):
        os.environ[f"{library}_NUM_THREADS"] = str(count)
    threadpool_limits(count)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(count)


def onnx_session(path: Path) -> Any:
    """Return an ONNX Runtime session on the CPU, with `num_threads()` threads."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    try:
        return onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no other base
        raise AsrkitError(f"{path} cannot be loaded ({error}). Export again.") from None


def exit_with_parent(parent: int, grace: float = 0) -> None:
    """End this process when the process `parent` ends, even by SIGKILL.

    With `grace`, this process first gets a SIGTERM, and that many seconds to act on it.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        if grace:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(grace)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _start_worker(parent: int) -> None:
    exit_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    keep_freed_memory()
    import torch

    torch.set_num_threads(1)


def map_in_processes(
    function: Callable[..., T], arguments: Iterable[tuple[Any, ...]], jobs: int
) -> Iterator[T]:
    """Yield `function(*each)` as the calls finish, using `jobs` single-threaded processes, including this one.

    A process takes seconds to start, so give each at least two calls to make. `arguments` is read lazily.
    """
    import torch

    threads = torch.get_num_threads()
    arguments = iter(arguments)
    pool = ProcessPoolExecutor(
        max(1, jobs - 1), multiprocessing.get_context("spawn"), _start_worker, (os.getpid(),)
    )
    running: set[Future[T]] = set()
    torch.set_num_threads(1)
    keep_freed_memory()
    try:
        for own in arguments:
            # Two calls for each worker, so that it has the next one while this process is busy.
            wanted = max(0, 2 * (jobs - 1) - len(running))
            running.update(pool.submit(function, *each) for each in itertools.islice(arguments, wanted))
            yield function(*own)
            done, running = wait(running, timeout=0)
            yield from (future.result() for future in done)
        yield from (future.result() for future in as_completed(running))
    except BrokenProcessPool:
        raise AsrkitError(
            "a worker was killed, perhaps for lack of memory. Run again with a lower --num-jobs."
        ) from None
    finally:
        torch.set_num_threads(threads)
        pool.shutdown(cancel_futures=True)
