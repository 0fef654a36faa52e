"""What holds for the kernels as compiled code, beyond their values."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.core import kernels as cpu_kernels
from asrkit.fsa.path_sum import backend_for, needs_host_copy
from asrkit.losses.sequence import CtcConfig, CtcHead

ROOT = Path(__file__).resolve().parents[2]


def compile_triton(*flags):
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tools" / "compile_triton.py", *flags]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_triton_kernels_compile_for_a100_and_h100():
    output = compile_triton()
    for kernel in (
        "trellis",
        "numerator",
        "narrow",
        "wide",
        "backoff",
        "posterior",
        "counts",
        "masking",
        "matrices",
        "total",
        "normalize",
        "gradient",
        "lattice",
        "arc_counts",
        "convolve",
        "correlate",
    ):
        assert f"sm_80 {kernel}_kernel" in output
        assert f"sm_90 {kernel}_kernel" in output
    assert all("tensor cores" in line for line in output.splitlines() if "wide_kernel" in line)


@pytest.mark.slow
def test_triton_compiles_a_fixed_few_kernels_for_any_number_of_shapes():
    """The numerator has three numbers of threads."""
    assert compile_triton("--count", "60").splitlines() == [
        "phones: 8 compilations in 60 batches (masking 1, matrices 1, narrow 1, numerator 3, posterior 1, total 1)",
        "BPE: 8 compilations in 60 batches (masking 1, matrices 1, numerator 3, posterior 1, total 1, wide 1)",
        "back-off: 6 compilations in 60 batches (masking 1, numerator 3, posterior 1, trellis 1)",
    ]


@pytest.mark.slow
def test_the_cpu_kernels_pass_with_bounds_checks_and_narrow_vectors(tmp_path):
    """Eight lanes and no host-specific instructions, as on other processors."""
    env = os.environ | {
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    files = ["tests/fsa/test_scores.py", "tests/fsa/test_backoff.py"]
    chosen = "((enumeration or those_of_all_paths or dense_sum) and cpu) or flat_p or every_lane or pruning"
    command = [sys.executable, "-m", "pytest", "-q", "tests/losses", *files, "-k", chosen]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.fixture
def toolchain(tmp_path, monkeypatch):
    """Return a folder with all that Triton needs, which is the only place where any of it is found."""
    (tmp_path / "gcc").touch(0o755)
    (tmp_path / "Python.h").touch()
    for variable in ("TRITON_INTERPRET", "CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sysconfig.get_paths", lambda scheme: {"include": str(tmp_path)})
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    backend_for.cache_clear()
    yield tmp_path
    backend_for.cache_clear()


@pytest.mark.parametrize("compiler", ["gcc", "own-cc"])
def test_with_a_compiler_and_headers_a_gpu_gets_triton(toolchain, monkeypatch, messages, compiler):
    if compiler != "gcc":
        (toolchain / "gcc").rename(toolchain / compiler)
        monkeypatch.setenv("CC", compiler)
    assert backend_for("cuda").is_fused(torch.zeros(1))
    assert not needs_host_copy(backend_for("cuda"), torch.device("cuda"))
    assert not messages


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        ("triton", "Triton is not installed"),
        ("gcc", "neither gcc nor clang is found"),
        ("CC", 'CC names "no-cc"'),
        ("Python.h", "Python.h, which is not in .*python3-dev"),
    ],
)
def test_where_triton_cannot_run_the_sums_go_to_the_host_and_the_log_says_why(
    toolchain, monkeypatch, messages, missing, cause
):
    if missing == "triton":
        monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    elif missing == "CC":
        monkeypatch.setenv("CC", "no-cc")
    else:
        (toolchain / missing).unlink()
    for _ in range(2):
        assert needs_host_copy(backend_for("cuda"), torch.device("cuda"))
    (message,) = messages
    assert re.search(f"{cause}.*run on the CPU", message)
    with pytest.raises(AsrkitError, match=f"{cause}.*--fsa-backend torch"):
        CtcHead(CtcConfig(fsa_backend="triton"))


@pytest.mark.parametrize("openmp", [True, False])
def test_every_job_runs_once_and_errors_come_back(monkeypatch, openmp):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    if not openmp:
        monkeypatch.setattr(cpu_kernels, "_openmp_parallel", lambda: None)
    done = []
    cpu_kernels.for_each(done.append, range(100))
    assert np.array_equal(sorted(done), range(100))
    with pytest.raises(ZeroDivisionError):
        cpu_kernels.for_each(lambda n: 1 / n, [1, 0, 2])
