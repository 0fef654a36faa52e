#!/usr/bin/env python3
"""Decode AN4 under the grammar of its prompts, and count how much other audio that grammar rejects.

With --digits, decode single digits at 8 kHz under a grammar of ten words. They are cut out by the model's alignment.
"""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
import soxr

from asrkit.decoding.biasing.grammar_decoder import DEFAULT_MIN_CONFIDENCE
from asrkit.decoding.timed.words import Transcription
from asrkit.inference import Transcriber
from asrkit.scoring.error_rates import count_pairs

GRAMMAR = Path(__file__).resolve().parents[3] / "egs" / "an4" / "prompts.gram"
_RATE = 16000
_CLIP_SECONDS = 4
_MOST = 130
_DIGITS = ("ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE")
_TELEPHONE_RATE = 8000
_MARGIN = 0.03
"""Seconds on each side of a word that is cut out."""
_SHORTEST_WORD = 0.25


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


def _cut_words(model: Transcriber, path: Path, text: str) -> list[tuple[str, np.ndarray]]:
    samples = _samples(path, _TELEPHONE_RATE)
    clips = []
    for word in model.align(path, text).words:
        first, stop = (round(time * _TELEPHONE_RATE) for time in (word.start - _MARGIN, word.end + _MARGIN))
        if word.text in _DIGITS or word.end - word.start >= _SHORTEST_WORD:
            clips.append((word.text, samples[max(0, first) : stop]))
    return clips


def _digits(model: Transcriber, prompts: dict[Path, str], speech: Path, thresholds: Sequence[float]) -> None:
    def bound(clips: Sequence[np.ndarray]) -> list[Transcription]:
        return [model.transcribe(clip, _TELEPHONE_RATE, grammar=_DIGITS, min_confidence=0) for clip in clips]

    words = [word for path, text in prompts.items() for word in _cut_words(model, path, text)]
    digits = {index: text for index, (text, _) in enumerate(words) if text in _DIGITS}
    results = bound([words[index][1] for index in digits])
    right = [
        np.mean([_accepted(result, threshold) == [text] for result, text in zip(results, digits.values())])
        for threshold in (0, *thresholds)
    ]
    print(f"digits: right {', '.join(f'{share:.1%}' for share in right)}; {_rejected(results, thresholds)}")

    texts = dict(
        line.split(" ", 1) for path in speech.rglob("*.trans.txt") for line in path.read_text().splitlines()
    )
    sentences = {path: texts[path.stem] for path in _spread(sorted(speech.rglob("*.flac")))}
    whole = [_samples(path, _TELEPHONE_RATE) for path in sentences]
    read_words = [word for path, text in sentences.items() for word in _cut_words(model, path, text)]
    others = {
        f"sentences of {speech.name}": whole,
        "their second second": [samples[_TELEPHONE_RATE : 2 * _TELEPHONE_RATE] for samples in whole],
        "their single words": [clip for text, clip in read_words if text not in _DIGITS],
        "AN4's other words and letters": [clip for text, clip in words if text not in _DIGITS],
    }
    for name, clips in others.items():
        print(f"{name}: {_rejected(bound(_spread(clips)), thresholds)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("an4", type=Path)
    parser.add_argument("part", choices=("train", "test"))
    parser.add_argument("--speech", type=Path, required=True, help="a folder of other sentences")
    parser.add_argument("--sounds", type=Path, nargs="*", default=[], help="folders of music or noise")
    parser.add_argument("--thresholds", type=float, nargs="+", default=[DEFAULT_MIN_CONFIDENCE])
    parser.add_argument("--digits", action="store_true")
    args = parser.parse_args()
    logging.getLogger("asrkit").setLevel(logging.ERROR)
    model = Transcriber(args.model)

    def bound(samples: np.ndarray, rate: int = _RATE) -> Transcription:
        return model.transcribe(samples, rate, grammar=GRAMMAR, min_confidence=0)

    names = _spread((args.an4 / "etc" / f"an4_{args.part}.fileids").read_text().split())
    lines = _spread((args.an4 / "etc" / f"an4_{args.part}.transcription").read_text().splitlines())
    refs = [[word for word in line.split() if word.isalpha()] for line in lines]
    paths = [next(args.an4.glob(f"wav/{name}.*")) for name in names]
    if args.digits:
        _digits(model, dict(zip(paths, map(" ".join, refs))), args.speech, args.thresholds)
        return

    def wer(hyps: list[list[str]]) -> str:
        return f"{100 * count_pairs(refs, hyps).errors / sum(map(len, refs)):.1f}"

    for rate in (16000, 8000):
        clips = [_samples(path, rate) for path in paths]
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
