#!/usr/bin/env python3
"""Measure the handling of one's own corpus.

scale    time and peak memory of asrkit check and of training's first step, on corpora of several sizes
swaps    how many swapped transcripts asrkit check --model finds
"""

import argparse
import io
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from asrkit.corpus.checking.check import ImportConfig, check_corpus

_ASRKIT = [sys.executable, "-c", "from asrkit.cli import main; main()"]
_NOISE_BYTES = 4000
"""Of each WAV file. The rest is a hole in the file, so that it takes one block of the disk."""


def _measured(*command: object) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of a command."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: {command} failed.")
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def _write_corpus(folder: Path, size: int) -> Path:
    """Every utterance has its own sentence and its own second of audio. Equal audio would be left out as copies."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=4)) for _ in range(2000)]
    wav = io.BytesIO()
    soundfile.write(wav, np.zeros(16000), 16000, format="WAV")
    header = wav.getvalue()[:44]
    with (folder / "manifest.jsonl").open("w") as manifest:
        for number in range(size):
            path = folder / str(number // 100) / f"{number}.wav"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(header + draw.randbytes(_NOISE_BYTES))
            os.truncate(path, len(wav.getvalue()))
            print(
                json.dumps({"audio_filepath": str(path), "text": " ".join(draw.choices(words, k=3))}),
                file=manifest,
            )
    return folder / "manifest.jsonl"


def scale(args: argparse.Namespace) -> None:
    print(
        "| Utterances | Check, s | MB | Prepare, s | MB | First step, s | MB |\n|--:|--:|--:|--:|--:|--:|--:|"
    )
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as name:
            manifest = _write_corpus(Path(name), size)
            recipe = Path(name, "recipe")
            figures = [_measured(*_ASRKIT, "check", manifest)]
            _measured(*_ASRKIT, "new", recipe, "--from", manifest, "--tokens", "char")
            light = ("--feature-storage", "none", "--speed-perturb", "false", "--stop-stage", 3)
            figures.append(_measured(recipe / "prepare.sh", *light))
            same = ("--width", 128, "--feedforward-dim", 256, "--num-encoder-layers", 8, "--max-duration", 60)
            figures.append(_measured(recipe / "train.py", *same, "--max-steps", 1))
        print(f"| {size:,} | " + " | ".join(f"{s:.1f} | {mb:,.0f}" for s, mb in figures) + " |", flush=True)


def swaps(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        said = list(check_corpus(args.corpus, ImportConfig(), folder).utterances())
        chosen = random.Random(args.seed).sample(range(len(said)), round(0.02 * len(said)))
        texts = {index: said[other].text for index, other in zip(chosen, [*chosen[1:], chosen[0]])}
        swapped = {said[index].id for index, text in texts.items() if text != said[index].text}
        with (args.write or folder / "swapped.jsonl").open("w") as manifest:
            for index, each in enumerate(said):
                where = {"audio_filepath": each.path, "offset": each.start, "duration": each.duration}
                entry = {"id": each.id, "speaker": each.speaker, "text": texts.get(index, each.text), **where}
                print(json.dumps(entry), file=manifest)
        if not args.model:
            return
        command = [*_ASRKIT, "check", manifest.name, "--model", args.model, "--output-dir", name]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
        ranked = [line.split()[1] for line in (folder / "ranking.txt").read_text().splitlines()]
    worst = ranked[: math.floor(0.04 * len(said))]
    print(
        f"of {len(swapped)} swapped transcripts, {len(swapped & set(worst))} are among the worst {len(worst)}, and "
        f"{len(swapped - set(ranked))} were left out before, as too long for their audio"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    (scaling := commands.add_parser("scale")).set_defaults(run=scale)
    scaling.add_argument("--sizes", type=int, nargs="+", default=[30_000, 300_000])
    (swapping := commands.add_parser("swaps")).set_defaults(run=swaps)
    swapping.add_argument("corpus", type=Path)
    swapping.add_argument("--model")
    swapping.add_argument("--seed", type=int, default=0)
    swapping.add_argument(
        "--write", type=Path, metavar="FILE", help="keep the swapped manifest, to train on it"
    )
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
