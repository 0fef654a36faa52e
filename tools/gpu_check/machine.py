"""What the figures were measured on."""

from __future__ import annotations

import importlib.metadata
import platform
import shutil
from collections.abc import Iterator

import torch

from asrkit.core.machine import available_cores
from tools.gpu_check.parts import Figure, Setting


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def describe(setting: Setting) -> Iterator[Figure]:
    if not setting.cpu:
        gpu = torch.cuda.get_device_properties(0)
        yield Figure("GPU", f"{torch.cuda.device_count()} × {gpu.name}, {gpu.total_memory / 1e9:.0f} GB")
    shared_memory = shutil.disk_usage("/dev/shm").free
    yield Figure("host", f"{available_cores()} cores, {shared_memory / 1e9:.1f} GB free in /dev/shm")
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    versions += [_version(package) for package in ("triton", "numba", "lhotse")]
    yield Figure("software", ", ".join(versions))
