#!/usr/bin/env python3
"""Compare an export's WER in asrkit and in sherpa-onnx."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from asrkit.scoring.error_rates import count_pairs

_ASRKIT = [sys.executable, "-c", "from asrkit.cli import main; main()"]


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("speech", type=Path, help="a set of LibriSpeech")
    parser.add_argument("--stride", type=int, default=1, help="take every so-manyth file")
    parser.add_argument("--streaming", action="store_true")
    args = parser.parse_args()
    _compare_with_sherpa(args.export, args.speech, args.stride, args.streaming)


if __name__ == "__main__":
    main()
