#!/usr/bin/env python3
"""Time LF-MMI's loss and gradient beside k2 and torch's CTC, on the same batches of 16.

Each system runs in a process of its own, and k2 in the environment of tools/k2_env.sh. Errors are
against asrkit's float64 kernel, which the tests check against enumeration and against k2 without a beam.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from tools.benchmarks.mmi.cases import Case, random_cases, text_cases, trained_cases  # noqa: E402

_MOST_EXACT_WEIGHTS = 10**6
"""With a larger bigram the float64 reference takes hours, and errors are not shown."""


def _measure(
    python: str, system: str, folder: Path, args: argparse.Namespace, limit: float | None
) -> dict[str, np.ndarray] | str:
    """Return the measurements, or why there are none."""
    device = "cpu" if system == "exact" else args.device
    files = [str(folder / "case.npz"), str(folder / "result.npz")]
    command = [python, "-m", "tools.benchmarks.mmi.systems", system, *files, device, str(args.threads)]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=limit, check=False)
    except subprocess.TimeoutExpired:
        return f"stopped after {limit:.0f} s, as slower than k2's other mode"
    if done.returncode:
        return f"failed: {(done.stderr.strip().splitlines() or [f'status {done.returncode}'])[-1][:100]}"
    return dict(np.load(files[1]))


def _run_case(case: Case, args: argparse.Namespace, folder: Path) -> None:
    arrays = case.arrays()
    np.savez(folder / "case.npz", allow_pickle=False, **arrays)
    small = "bigram" not in arrays or arrays["bigram"].size <= _MOST_EXACT_WEIGHTS
    exact = _measure(sys.executable, "exact", folder, args, None) if small else ""
    ours = np.nan
    k2_limit = None
    for system in ("asrkit", *case.peers):
        is_k2 = system.startswith("k2")
        started = time.perf_counter()
        if is_k2 and not args.k2_python:
            continue
        result = _measure(
            args.k2_python if is_k2 else sys.executable, system, folder, args, k2_limit if is_k2 else None
        )
        if isinstance(result, str):
            print(f"| {case.name} | {system} | {result} |", flush=True)
            continue
        ours = float(result["seconds"]) if system == "asrkit" else ours
        k2_limit = 20 + time.perf_counter() - started if is_k2 else None
        errors = ["", ""]
        if system != "ctc_loss" and not isinstance(exact, str):
            errors = [
                f"{abs(result['loss'] / exact['loss'] - 1):.0e}",
                f"{np.abs(result['grad'] - exact['grad']).max():.0e}",
            ]
        figures = [f"{1000 * result['seconds']:,.1f}", f"{result['seconds'] / ours:,.1f}"]
        figures += [f"{result[name]:,.0f}" for name in ("memory", "working_memory")]
        print(
            f"| {' | '.join([case.name if system == 'asrkit' else '', system, *figures, *errors])} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trained",
        type=Path,
        nargs="+",
        default=[],
        metavar="CHECKPOINT",
        help="also use these models' outputs",
    )
    parser.add_argument("--text", type=Path, help="also use BPE pieces and their bigram from this text")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose name holds this")
    parser.add_argument("--k2-python", metavar="PATH", help="a Python that has k2; '' leaves k2 out")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    if args.k2_python is None:
        args.k2_python = subprocess.run(
            [ROOT / "tools" / "k2_env.sh"], stdout=subprocess.PIPE, text=True, check=False
        ).stdout.strip()
    print(
        f"{args.device}, {args.threads} threads, torch {torch.__version__}{'' if args.k2_python else ', without k2'}\n"
    )
    print(
        "| Case | System | ms | × asrkit's time | Peak MB | Of that, in calls | Loss error | Gradient error |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        trained = (case for path in args.trained for case in trained_cases(path))
        for case in (*random_cases(), *(text_cases(args.text) if args.text else ()), *trained):
            if args.only in case.name:
                _run_case(case, args, Path(folder))


if __name__ == "__main__":
    main()
