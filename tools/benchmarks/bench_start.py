#!/usr/bin/env python3
"""Measure what a rank takes from its start to its first batch, on a made-up corpus with speed copies.

Each row is a whole program, with a small model. Times are CPU times. prepare.sh normally builds the indexes;
here the first rank does.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_MAKE_DATA = """
import pathlib, sys
from tests.large_data import make_large_data
folder, hours, shards = sys.argv[1:]
make_large_data(pathlib.Path(folder), float(hours), vocabulary=200_000, all_different=True, in_shards=shards == "True")
"""
_START_A_RANK = """
import sys
from asrkit.core.flags import parse_settings
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training.ranks import Ranks
flags = ["--data-dir", sys.argv[1], "--conf", "egs/librispeech/conf/small.yaml", "--valid-wer", "false"]
task = build_task(parse_settings(TrainConfig, flags, {}), Ranks())
task.setup()
task.train_batches(1)[0]
print(task.train.description)
"""


def _report(name: str, code: str, *arguments: object) -> str:
    """Run `code`, print its row, and return the last line that it printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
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
    parser.add_argument("--shards", action="store_true", help="audio in tar shards, and no stored features")
    args = parser.parse_args()
    print("| Program | CPU seconds | Peak MB |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        _report("making the corpus, and stages 3 to 5", _MAKE_DATA, folder, args.hours, args.shards)
        _report("a rank that builds the indexes", _START_A_RANK, folder)
        description = _report("a rank", _START_A_RANK, folder)
    print(f"\n{description}")


if __name__ == "__main__":
    main()
