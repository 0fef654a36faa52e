"""What the machine offers this process, within its affinity mask and its container."""

from __future__ import annotations

import ctypes
import math
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
"""Options of glibc's mallopt."""


def _control_group(name: str) -> list[str]:
    """Return the fields of one of the container's limits, of which the first is "max" if there is none."""
    try:
        return Path("/sys/fs/cgroup", name).read_text().split()
    except OSError:
        return ["max"]


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _control_group("cpu.max")
    if quota[0] == "max":
        return cores
    microseconds, period = map(int, quota)
    return min(cores, math.ceil(microseconds / period))


def available_memory() -> int:
    """Return the machine's memory in bytes, or the container's if that is less."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _control_group("memory.max")[0]
    return total if limit == "max" else min(total, int(limit))


def faster_in_bfloat16(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """Return whether the CPU multiplies matrices faster in bfloat16 than in float32.

    Intel's do only with AMX, which a virtual machine may hide: their AVX-512 is half as fast in bfloat16.
    """
    try:
        words = set(cpuinfo.read_text().split())
    except OSError:
        return False
    return "amx_bf16" in words or {"avx512_bf16", "AuthenticAMD"} <= words


def resident_megabytes(peak: bool = False) -> float:
    """Return what this process holds, or the most that it has held."""
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index("VmHWM:" if peak else "VmRSS:") + 1]) * 1024 / 1e6


def keep_freed_memory() -> None:
    """Ask glibc to reuse freed blocks. Otherwise every step's tensors go back to the kernel and fault in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
