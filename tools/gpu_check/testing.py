"""The tests that use a GPU, in three parts that can run at the same time."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pytest

from tools.gpu_check.parts import ROOT, Figure, Setting

_ON_GPU = "tests/recipe/test_on_gpu.py"


class _Tally:
    """A pytest plugin that counts the tests' outcomes."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.failed: list[str] = []

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.failed:
            self.failed.append(report.nodeid.rpartition("::")[2])
            # At once, since pytest's own summary is lost if the part runs out of time.
            print(f"\n{report.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)


def _run_tests(setting: Setting, *selection: str) -> Iterator[Figure]:
    os.chdir(ROOT)
    tally = _Tally()
    arguments = ["-v", "-p", "no:cacheprovider", *selection]
    status = pytest.main(arguments if setting.cpu else ["--gpu", *arguments], [tally])
    counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(tally.counts.items()))
    yield Figure("tests", counts or "none ran", "none fails", status == pytest.ExitCode.OK)
    if status != pytest.ExitCode.OK:
        sys.exit(", ".join(tally.failed) or f"pytest ended with {pytest.ExitCode(status).name}")


def kernels(setting: Setting) -> Iterator[Figure]:
    """The losses against enumeration and k2's values, through Triton and through plain torch, and features."""
    if setting.cpu:
        return _run_tests(setting, "tests/losses/test_lfmmi.py::test_strides_do_not_matter[torch]")
    files = [
        "tests/fsa",
        "tests/losses",
        "tests/data/test_device_batches.py",
        "tests/models/test_compiled_layers.py",
    ]
    return _run_tests(
        setting, *files, "-k", "triton or torch or test_device or test_compiled", "-m", "not slow"
    )


def recipe(setting: Setting) -> Iterator[Figure]:
    """Whole runs on one GPU: each encoder's waits for the device, and each precision."""
    if setting.cpu:
        return _run_tests(setting, "tests/data/test_conditions.py::test_short_stereo_noise_is_repeated")
    return _run_tests(setting, _ON_GPU, "-k", "not nccl")


def sync(setting: Setting) -> Iterator[Figure]:
    """Each sync strategy over NCCL."""
    if setting.cpu:
        return _run_tests(setting, "tests/training/test_sampling.py")
    return _run_tests(setting, _ON_GPU, "-k", "nccl")
