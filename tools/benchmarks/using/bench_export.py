#!/usr/bin/env python3
"""Compare an export's WER in asrkit and in sherpa-onnx, or its start with another checkout's."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import soundfile

from asrkit.scoring.error_rates import count_pairs

ROOT = Path(__file__).resolve().parents[3]
_ASRKIT = [sys.executable, "-c", "from asrkit.cli import main; main()"]
_TURNS = 4


def _compare_with_sherpa(export: Path, speech: Path, stride: int, streaming: bool) -> None:
    lines = [line.split() for path in speech.rglob("*.trans.txt") for line in path.read_text().splitlines()]
    refs = {key: words for key, *words in lines}
    files = sorted(speech.rglob("*.flac"))[::stride]
    sherpa = [sys.executable, export / "sherpa-onnx" / "transcribe.py", *files, *["--streaming"] * streaming]
    own = [*_ASRKIT, "transcribe", export, *files, "--vad", "false", *["--chunk-ms", "320"] * streaming]
    for name, command in {"asrkit": own, "sherpa-onnx": sherpa, "with --int8": [*sherpa, "--int8"]}.items():
        printed = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
        hyps = {key: words for key, *words in map(str.split, printed.splitlines())}
        counts = count_pairs([refs[path.stem] for path in files], [hyps[path.stem] for path in files])
        print(counts.line(name), flush=True)


def _time_start(checkouts: list[tuple[Path, Path]], speech: Path) -> None:
    """Print the least time and its peak memory, from the start of the process."""
    samples, rate = soundfile.read(min(speech.rglob("*.flac")))
    figures: dict[Path, list[tuple[float, float]]] = {checkout: [] for checkout, _ in checkouts}
    with tempfile.TemporaryDirectory() as folder:
        soundfile.write(Path(folder, "a.wav"), samples[: 3 * rate], rate)
        for checkout, export in checkouts * _TURNS:
            command = [*_ASRKIT, "transcribe", str(export.resolve()), "a.wav", "--runtime", "onnx"]
            environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
            started = time.perf_counter()
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"{checkout} failed")
            figures[checkout].append((time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6))
    for checkout, own in figures.items():
        seconds, megabytes = min(own)
        print(f"{checkout}: {seconds:.2f} s, {megabytes:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("speech", type=Path, help="a set of LibriSpeech")
    parser.add_argument("--stride", type=int, default=1, help="take every so-manyth file")
    parser.add_argument("--streaming", action="store_true")
    parser.add_argument("--start-beside", type=Path, nargs=2, metavar=("CHECKOUT", "ITS_EXPORT"))
    args = parser.parse_args()
    if args.start_beside:
        _time_start([(ROOT, args.export), tuple(args.start_beside)], args.speech)
    else:
        _compare_with_sherpa(args.export, args.speech, args.stride, args.streaming)


if __name__ == "__main__":
    main()
