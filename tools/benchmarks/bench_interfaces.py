#!/usr/bin/env python3
"""Time each command and each public function on a small input and on one ten times as large, cold and warm.

A cold run has no cached results, and a warm one follows it. Both have the compiled kernels, but for the row that says
otherwise: a run that compiles any is repeated. Times are CPU seconds on one thread.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from asrkit.data.data_dir import DataDir
from tools.benchmarks.interfaces import functions
from tools.benchmarks.interfaces.inputs import link_run, write_inputs

ROOT = Path(__file__).resolve().parents[2]
_SCALES = "--lm-scale 1 --blank-penalty 0 --word-penalty 0 --phrase-scale 0.5"
COMMANDS = {
    "demo": "asrkit demo --num-sentences {size}0 --num-epochs 1",
    "check": "asrkit check {inputs}/corpus",
    "new": "asrkit new {new} --from {inputs}/corpus",
    "prepare.sh": "asrkit new recipe --from {inputs}/corpus; recipe/prepare.sh --num-jobs 1",
    "train.py --help": "python {egs}/librispeech/train.py --help",
    "import torch": "python -c 'import torch'",
    "train.py": "python {egs}/librispeech/train.py --conf {egs}/librispeech/conf/small.yaml --data-dir data "
    "--exp-dir {new} --num-epochs 1 --num-workers 0",
    "lm/train.py": "python {egs}/lm/train.py --text {inputs}/text.txt --exp-dir {new} --num-epochs 1",
    "decode.py": "python {egs}/librispeech/decode.py --exp-dir exp --data-dir data",
    "export": f"asrkit export exp model --data-dir data {_SCALES}",
    "transcribe": "asrkit transcribe {export} {inputs}/short.wav",
    "transcribe, compiling": "env NUMBA_CACHE_DIR=numba asrkit transcribe {export} {inputs}/short.wav",
    "align": "asrkit align {export} {inputs}/long.wav {inputs}/long.txt",
    "segment": "asrkit segment {export} {inputs}/long.wav {inputs}/long.txt --output-dir {new}",
    "label": "asrkit label {export} {inputs}/clips --output-dir {new}",
    "score": "asrkit score {inputs}/ref.txt {inputs}/hyp.txt",
    "runs": "asrkit runs {runs}",
}
"""Each row's command. What stands before a semicolon prepares for it. {new} is another folder in each run."""
_PROGRAMS = {
    "python": [sys.executable],
    "asrkit": [sys.executable, "-c", "from asrkit.cli import main; main()"],
}
_TIMER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print("", usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""
"""A process's peak memory counts its parent's, so each command gets a small parent."""


class Timing(NamedTuple):
    cold: float
    warm: float
    megabytes: float | None = None
    """The warm process's peak."""


Timings = dict[str, Timing]


class Bench(NamedTuple):
    """One checkout at one size."""

    checkout: Path
    size: int
    inputs: Path
    args: argparse.Namespace

    def _run(self, command: Sequence[object], folder: Path) -> tuple[str, float, float]:
        """Return what the command printed, its CPU seconds and its peak MB."""
        environment = os.environ | {"PYTHONPATH": str(self.checkout), "XDG_CACHE_HOME": str(folder / "cache")}
        environment |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        words = [each for word in map(str, command) for each in _PROGRAMS.get(word, [word])]
        done = subprocess.run(
            [sys.executable, "-S", "-c", _TIMER, *words],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
        )
        if done.returncode or "Traceback" in done.stderr:
            print(f"{shlex.join(words)} failed in {self.checkout}:\n{done.stderr[-2000:]}", file=sys.stderr)
        seconds, kibibytes = (math.nan, math.nan) if done.returncode else map(float, done.stdout.split()[-2:])
        return done.stdout, seconds, kibibytes * 1024 / 1e6

    def _command(self, name: str, folder: Path) -> Timings:
        link_run(folder, self.args.exp_dir, DataDir(self.args.data_dir), self.size)
        paths = {"inputs": self.inputs, "export": self.args.export, "egs": self.checkout / "egs"}
        for index in range(self.size):
            (folder / f"run-{index}").symlink_to(self.args.exp_dir)
        fields = {key: shlex.quote(str(path)) for key, path in paths.items()}
        fields |= {"size": str(self.size), "runs": " ".join(path.name for path in folder.glob("run-*"))}
        *before, command = COMMANDS[name].split(";")
        *_, (_, cold, _), (_, warm, megabytes) = (
            self._run(shlex.split(each.format(new=f"new-{index}", **fields)), folder)
            for index, each in enumerate([*before, command, command])
        )
        return {name: Timing(cold, warm, megabytes)}

    def _functions(self, names: Sequence[str], folder: Path) -> Timings:
        text, _, _ = self._run(
            ["python", functions.__file__, self.size, self.inputs, self.args.export, *names], folder
        )
        rows = [json.loads(line) for line in text.splitlines() if line.startswith('["')]
        return {name: Timing(cold, warm) for name, cold, warm in rows}

    def measure(self, names: Sequence[str]) -> Timings:
        """Return the timings of one command, or of functions, from a run that compiled no kernel into the checkout."""
        while True:
            kernels = set((self.checkout / "asrkit").rglob("*.nbc"))
            with tempfile.TemporaryDirectory() as folder:
                is_command = names[0] in COMMANDS
                timings = (
                    self._command(names[0], Path(folder))
                    if is_command
                    else self._functions(names, Path(folder))
                )
            if kernels == set((self.checkout / "asrkit").rglob("*.nbc")):
                return timings


def _seconds(seconds: float) -> str:
    return f"{seconds:#.3g}".rstrip(".") if seconds >= 1 else f"{seconds:#.2g}"


def _cells(own: Timing | None, peer: Timing | None) -> Iterator[str]:
    for part in ("cold", "warm"):
        ours, theirs = (getattr(each, part, math.nan) for each in (own, peer))
        yield _seconds(ours) + (f" ({ours / theirs:.2g} of {_seconds(theirs)})" if peer else "")
    yield " of ".join(f"{each.megabytes:,.0f}" for each in (own, peer) if each and each.megabytes)


def main() -> None:
    rows = [*COMMANDS, *functions.FUNCTIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    for name, meaning in {"exp_dir": "a small run", "data_dir": "its data", "export": "its export"}.items():
        parser.add_argument(name, type=lambda path: Path(path).resolve(), help=meaning)
    parser.add_argument("--only", nargs="+", choices=rows, default=rows, metavar="ROW", help="; ".join(rows))
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10], help="factors on the small input")
    parser.add_argument(
        "--beside", type=Path, metavar="CHECKOUT", help="time it too; it must open the three folders"
    )
    args = parser.parse_args()
    checkouts = [ROOT, *([args.beside.resolve()] if args.beside else [])]
    calls = [name for name in args.only if name in functions.FUNCTIONS]

    print("| Row |", *(f"× {size}: cold | warm | MB |" for size in args.sizes))
    print("|---|" + "--:|" * 3 * len(args.sizes))
    with tempfile.TemporaryDirectory() as folder:
        benches = []
        for size in args.sizes:
            write_inputs(inputs := Path(folder, str(size)), DataDir(args.data_dir), size)
            benches.append([Bench(checkout, size, inputs, args) for checkout in checkouts])
        for names in [*([name] for name in args.only if name in COMMANDS), *([calls] if calls else [])]:
            by_size = [[bench.measure(names) for bench in each] for each in benches]
            for name in names:
                cells = (
                    cell
                    for own, *peer in by_size
                    for cell in _cells(own.get(name), peer[0].get(name) if peer else None)
                )
                print(f"| `{name}` |", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
