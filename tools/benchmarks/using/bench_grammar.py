#!/usr/bin/env python3
"""Decode AN4 under the grammar of its prompts, and count how much other audio that grammar rejects."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
import soxr

from asrkit.decoding.own_words.sentences import DEFAULT_MIN_CONFIDENCE
from asrkit.decoding.timed.words import Transcription
from asrkit.inference import Transcriber
from asrkit.scoring.error_rates import count_pairs

GRAMMAR = Path(__file__).resolve().parents[3] / "egs" / "an4" / "prompts.gram"
_RATE = 16000
_CLIP_SECONDS = 4
_MOST = 130


def _samples(path: Path, rate: int = _RATE) -> np.ndarray:
    samples, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(1), own_rate, rate)


def _spread(items: list) -> list:
    return items[:: max(1, len(items) // _MOST)][:_MOST]


def _accepted(result: Transcription, threshold: float) -> list[str]:
    matches = [match for match in result.matches or () if match.confidence >= threshold]
    return " ".join(match.text for match in matches).upper().split()


def _rejected(results: Sequence[Transcription], thresholds: Sequence[float]) -> str:
    shares = [np.mean([not _accepted(result, threshold) for result in results]) for threshold in thresholds]
    return f"of {len(results)}, rejected " + ", ".join(f"{share:.1%}" for share in shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("an4", type=Path)
    parser.add_argument("part", choices=("train", "test"))
    parser.add_argument("--speech", type=Path, required=True, help="a folder of other sentences")
    parser.add_argument("--sounds", type=Path, nargs="*", default=[], help="folders of music or noise")
    parser.add_argument("--thresholds", type=float, nargs="+", default=[DEFAULT_MIN_CONFIDENCE])
    args = parser.parse_args()
    model = Transcriber(args.model)

    def bound(samples: np.ndarray, rate: int = _RATE) -> Transcription:
        return model.transcribe(samples, rate, grammar=GRAMMAR, min_confidence=0)

    names = _spread((args.an4 / "etc" / f"an4_{args.part}.fileids").read_text().split())
    lines = _spread((args.an4 / "etc" / f"an4_{args.part}.transcription").read_text().splitlines())
    refs = [[word for word in line.split() if word.isalpha()] for line in lines]

    def wer(hyps: list[list[str]]) -> str:
        return f"{100 * count_pairs(refs, hyps).errors / sum(map(len, refs)):.1f}"

    for rate in (16000, 8000):
        clips = [_samples(next(args.an4.glob(f"wav/{name}.*")), rate) for name in names]
        free = [model.transcribe(clip, rate).text.split() for clip in clips]
        results = [bound(clip, rate) for clip in clips]
        rates = [
            wer([_accepted(result, threshold) for result in results]) for threshold in (0, *args.thresholds)
        ]
        print(
            f"AN4 at {rate} Hz: free {wer(free)}; grammar {', '.join(rates)}; {_rejected(results, args.thresholds)}"
        )

    sentences = [bound(_samples(path)) for path in _spread(sorted(args.speech.rglob("*.flac")))]
    print(f"{args.speech.name}: {_rejected(sentences, args.thresholds)}", flush=True)
    for folder in args.sounds:
        sound = np.concatenate([_samples(path) for path in sorted(folder.rglob("*.wav"))])
        clips = _spread(np.array_split(sound, len(sound) // (_CLIP_SECONDS * _RATE)))
        print(f"{folder.name}: {_rejected(list(map(bound, clips)), args.thresholds)}")


if __name__ == "__main__":
    main()
