#!/usr/bin/env python3
"""Measure what a rank takes from its start to its first batch, on a made-up corpus with speed copies.

Each row is a whole program, with a small model. Times are CPU times.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_MAKE_DATA = """
import pathlib, sys
from tests.large_data import make_large_data
folder, hours, layout = sys.argv[1:]
make_large_data(pathlib.Path(folder), float(hours), vocabulary=200_000, all_different=True, layout=int(layout))
"""
_START_A_RANK = """
import sys
from asrkit.core.flags import parse_settings
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training.ranks import Ranks
flags = ["--data-dir", sys.argv[1], "--conf", "egs/librispeech/conf/small.yaml", "--valid-wer", "false"]
task = build_task(parse_settings(TrainConfig, flags, {}), Ranks())
task.train_batches(1)[0]
print(task.train.description)
"""


def _report(name: str, checkout: Path, code: str, *arguments: object) -> str:
    """Run `code` with the asrkit in `checkout`, print its row, and return the last line that it printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed.")
    print(f"| {name} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1e3:,.0f} |", flush=True)
    return output.splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=960)
    parser.add_argument(
        "--peer", type=Path, help="a checkout of the first release to compare with, on data in its layout"
    )
    args = parser.parse_args()
    print("| Program | CPU seconds | Peak MB |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        _report(
            "making the corpus, and stages 3 to 5",
            ROOT,
            _MAKE_DATA,
            folder,
            args.hours,
            1 if args.peer else 2,
        )
        description = _report("a rank", ROOT, _START_A_RANK, folder)
        if args.peer:
            peers = _report("a rank of the first release", args.peer, _START_A_RANK, folder)
            if peers != description:
                sys.exit(f"the two disagree on the data: {description}, and {peers}")
            shutil.rmtree(Path(folder, "cache"), ignore_errors=True)
            _report("the first rank that finds no index", ROOT, _START_A_RANK, folder)
    print(f"\n{description}")


if __name__ == "__main__":
    main()
