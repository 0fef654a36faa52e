"""Whether Triton can run here. At its first launch it builds a C extension, with the machine's own compiler."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch


def why_triton_cannot_run() -> str:
    """Return the cause and the way out, or nothing if Triton has all that it needs."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Install the version that your torch names"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return ""
    if torch.version.cuda and torch.cuda.is_available() and torch.cuda.get_device_capability() < (7, 0):
        return "Triton needs a GPU of compute capability 7.0 or more. Use a newer one"
    if "CC" in os.environ:
        if not shutil.which(os.environ["CC"]):
            return f'Triton needs a C compiler, and CC names "{os.environ["CC"]}", which is not found. Correct CC'
    elif not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and neither gcc nor clang is found. Install one, or name it in CC"
    folders = [sysconfig.get_paths("posix_prefix")["include"]]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        return (
            f"Triton needs Python.h, which is not in {folders[0]}. Install Python's headers "
            "(python3-dev or python3-devel)"
        )
    return ""
