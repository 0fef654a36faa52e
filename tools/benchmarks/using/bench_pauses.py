#!/usr/bin/env python3
"""Count a stream's errors with quiet before each sentence, and the words that it finds in an hour without speech."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import lfilter

from asrkit.inference import Transcriber
from asrkit.scoring.error_rates import count_pairs

_RATE = 16000
_COMMANDS = ["yes", "no", "stop", "go", "up", "down", "turn on the light", "turn off the light"]


def _streamed(
    model: Transcriber, pieces: Iterable[np.ndarray], grammar: list[str] | None = None
) -> list[str]:
    stream = model.stream(_RATE, grammar=grammar)
    for piece in pieces:
        stream.accept(piece.astype(np.float32))
    return [word.text for word in stream.finish().words]


def _without_speech(minutes: int, noise_files: list[Path]) -> Iterator[np.ndarray]:
    """Yield minutes of digital silence, hiss, hum, rumble and any recorded noise, in turn and at various levels."""
    rng = np.random.default_rng(0)
    size = 60 * _RATE
    time = np.arange(size) / _RATE
    for minute in range(minutes):
        hiss = rng.standard_normal(size)
        hum = sum(np.sin(2 * np.pi * 50 * k * time) / k for k in range(1, 8)) + 0.05 * hiss
        kinds = [0 * hiss, hiss, hum, lfilter([1], [1, -0.98], hiss)]
        kinds += [np.resize(soundfile.read(path)[0], size) for path in noise_files]
        sound = kinds[minute % len(kinds)]
        yield sound * 10 ** (rng.uniform(-70, -35) / 20) / max(sound.std(), 1e-9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("speech", type=Path, help="a set of LibriSpeech")
    parser.add_argument("--every", type=int, default=10, help="take every so many utterances")
    parser.add_argument("--minutes", type=int, default=60, help="without speech")
    parser.add_argument(
        "--noise", type=Path, help="a folder of WAV files at 16 kHz, for some of those minutes"
    )
    parser.add_argument("--vad", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    model = Transcriber(args.export, runtime="onnx", vad=args.vad)

    lines = [(path, line) for path in sorted(args.speech.rglob("*.trans.txt")) for line in path.open()]
    refs = [line.split()[1:] for _, line in lines[:: args.every]]
    audio = [
        soundfile.read(path.with_name(f"{line.split()[0]}.flac"))[0] for path, line in lines[:: args.every]
    ]
    quiet = np.random.default_rng(0).normal(0, 3e-4, 15 * _RATE)
    apart = count_pairs(refs, [_streamed(model, [samples]) for samples in audio])
    print(f"a stream for each sentence: {apart.errors} errors in {apart.words} words")
    words = _streamed(model, (piece for samples in audio for piece in (quiet, samples)))
    joined = count_pairs([[word for ref in refs for word in ref]], [words])
    print(f"one stream, with 15 s of quiet before each: {joined.errors} errors")

    noise_files = sorted(args.noise.rglob("*.wav")) if args.noise else []
    for name, grammar in (("without a grammar", None), ("with one", _COMMANDS)):
        words = _streamed(model, _without_speech(args.minutes, noise_files), grammar)
        print(f"{args.minutes} minutes without speech, {name}: {len(words)} words {' '.join(words[:20])}")


if __name__ == "__main__":
    main()
