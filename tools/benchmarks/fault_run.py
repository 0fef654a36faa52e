#!/usr/bin/env python3
"""Kill a two-rank training run again and again, and compare its final weights with an undisturbed run's.

Every third kill waits for a checkpoint to be half written, and every fifth comes while the run starts up.
Flags that are not known here go to the training script.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch


def _ranks(exp: Path) -> list[list[int]]:
    """Return, for each rank, the processes that have been it."""
    logs = [exp / "log" / f"log-train-{rank}" for rank in range(2)]
    texts = [log.read_text(encoding="utf-8") if log.exists() else "" for log in logs]
    return [[int(number) for number in re.findall(r"is process (\d+)", text)] for text in texts]


def _wait(condition: Callable[[], bool], job: subprocess.Popen[bytes]) -> None:
    while not condition():
        if job.poll() is not None:
            sys.exit(
                f"error: the run ended with status {job.returncode} before all kills. Give it more --steps."
            )
        time.sleep(0.0005)


def _half_written(exp: Path, since: float) -> list[str]:
    """Return the names of the files that have been begun since then, and are not yet in their place."""
    names = []
    for folder, _, files in os.walk(exp):
        staging = Path(folder).name
        if not staging.startswith(".partial."):
            continue
        with contextlib.suppress(FileNotFoundError):
            if any(Path(folder, file).stat().st_mtime > since for file in files):
                names.append(staging.removeprefix(".partial."))
    return names


def _kill_once(command: list[str], exp: Path, number: int, draw: random.Random, longest: float) -> str:
    before = [len(each) for each in _ranks(exp)]
    started = time.time()
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    if number % 5 == 0:
        time.sleep(draw.uniform(0, 8))
        job.kill()
        job.wait()
        return "the launcher, while starting"
    _wait(lambda: all(len(each) > count for each, count in zip(_ranks(exp), before)), job)
    chosen = (0, 1) if number % 3 == 0 else draw.choice([(0,), (1,), (0, 1)])
    victims = [_ranks(exp)[rank][-1] for rank in chosen]
    _wait(lambda: (exp / "last.pt").exists() and (exp / "last.pt").stat().st_mtime > started, job)
    time.sleep(draw.uniform(0, longest))
    _wait(lambda: number % 3 > 0 or bool(_half_written(exp, started)), job)
    for victim in victims:
        try:
            os.kill(victim, signal.SIGKILL)
        except ProcessLookupError:  # the launcher was quicker
            continue
    job.wait()
    writing = "".join(f", while writing {name}" for name in _half_written(exp, started))
    return f"rank {' and '.join(map(str, chosen))}{writing}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("script", help="a recipe's train.py")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument(
        "--longest",
        type=float,
        default=2.0,
        help="the most seconds from a restart's first checkpoint to its kill",
    )
    args, flags = parser.parse_known_args()
    flags = [
        "--world-size",
        "2",
        "--num-workers",
        "1",
        "--save-every-steps",
        "3",
        "--max-steps",
        str(args.steps),
        *flags,
    ]
    draw = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        killed = Path(folder, "killed")
        whole = Path(folder, "whole")
        command = [sys.executable, args.script, *flags, "--exp-dir"]
        for number in range(1, args.kills + 1):
            victim = _kill_once([*command, str(killed)], killed, number, draw, args.longest)
            step = torch.load(killed / "last.pt")["progress"]["step"] if (killed / "last.pt").exists() else 0
            print(f"kill {number}: {victim}; step {step} is saved", flush=True)
        for exp in (killed, whole):
            subprocess.run([*command, str(exp)], stdout=subprocess.DEVNULL, check=True)
        one = torch.load(killed / "last.pt", weights_only=True)["model"]
        other = torch.load(whole / "last.pt", weights_only=True)["model"]
    differing = [name for name in other if not torch.equal(one[name], other[name])]
    print(
        f"{len(differing)} of {len(other)} tensors differ from the undisturbed run's after {args.steps} steps"
    )
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
