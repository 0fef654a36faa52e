"""Running one function in a process of its own, with its peak memory. Also runs on Python 3.9.

Usage: python -m tools.benchmarks.decoding.worker MODULE FUNCTION, with its keyword arguments as JSON on standard input.
"""

from __future__ import annotations

import importlib
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

from asrkit.core.machine import available_memory, resident_megabytes

ROOT = Path(__file__).resolve().parents[3]


def call(python: str, module: str, function: str, **arguments: Any) -> dict[str, Any]:
    """Return what the function does, with `memory`: megabytes above the level after the module's imports."""
    done = subprocess.run(
        [python, "-m", __name__, f"{__package__}.{module}", function],
        input=json.dumps(arguments, default=str),
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(f"{function} ended with status {done.returncode}:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (int(0.8 * available_memory()),) * 2)
    work = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    before = resident_megabytes()
    result = work(**json.load(sys.stdin))
    print(f"\n{json.dumps({**result, 'memory': resident_megabytes(peak=True) - before})}")
