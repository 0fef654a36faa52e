#!/usr/bin/env python3
"""Send hours of speech through one stream, and print its speed and memory after each hour."""

from __future__ import annotations

import argparse
import itertools
import re
import time
from pathlib import Path

import numpy as np
import soundfile

from asrkit.inference import Transcriber

_RATE = 16000


def _own_megabytes() -> float:
    """Return the resident memory without mapped files, whose pages the system may take back."""
    (kibibytes,) = re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("speech", type=Path, help="a set of LibriSpeech, which is repeated")
    parser.add_argument("--hours", type=int, default=10)
    parser.add_argument("--runtime", default="onnx")
    parser.add_argument("--chunk-ms", type=int, default=320)
    args = parser.parse_args()
    stream = Transcriber(args.export, runtime=args.runtime).stream(_RATE, chunk_ms=args.chunk_ms)
    files = itertools.cycle(sorted(args.speech.rglob("*.flac")))
    block = args.chunk_ms * _RATE // 1000
    for hour in range(1, args.hours + 1):
        started = time.process_time()
        seconds = 0.0
        while seconds < 3600:
            samples, _ = soundfile.read(next(files), dtype="float32")
            for part in np.split(samples, range(block, len(samples), block)):
                stream.accept(part)
                stream.take_settled()
            seconds += len(samples) / _RATE
        factor = (time.process_time() - started) / seconds
        print(f"hour {hour}: {factor:.4f} of real time, {_own_megabytes():.0f} MB", flush=True)


if __name__ == "__main__":
    main()
