"""What holds for the kernels as compiled code, beyond their values."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from asrkit.core.compute import threads
from asrkit.fsa.gpu.backend import device_backend

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.slow
def test_the_triton_kernels_compile_for_a100_and_h100():
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, ROOT / "tools" / "compile_triton.py"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for kernel in ("trellis_kernel", "bigram_kernel", "counts_kernel"):
        assert f"sm_80 {kernel}" in done.stdout and f"sm_90 {kernel}" in done.stdout


@pytest.mark.slow
def test_the_cpu_kernels_pass_with_bounds_checks_and_narrow_vectors(tmp_path):
    """Eight lanes and no host-specific instructions, as on other processors."""
    env = os.environ | {
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    chosen = "(enumeration and cpu) or flat_p or every_lane or pruning"
    command = [sys.executable, "-m", "pytest", "-q", "tests/losses", "tests/fsa/test_scores.py", "-k", chosen]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_without_triton_a_gpu_gets_plain_torch_and_a_notice(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.warns(UserWarning, match="Triton is not installed"):
        assert not device_backend()._fused(torch.zeros(1))


@pytest.mark.parametrize("openmp", [True, False])
def test_every_job_runs_once_and_errors_come_back(monkeypatch, openmp):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    done = []
    threads.for_each(done.append, range(100))
    assert np.array_equal(sorted(done), range(100))
    with pytest.raises(ZeroDivisionError):
        threads.for_each(lambda n: 1 / n, [1, 0, 2])
