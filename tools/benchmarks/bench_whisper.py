#!/usr/bin/env python3
"""Whisper on a recording of LibriSpeech clips with minutes of music and silence in it, beside faster-whisper.

It prints the WER on the clips and on the recording, as `asrkit score --normalize` counts it, the words that were
invented in the music and the silence, and the CPU time. Both programs run the same converted int8 model on one
thread, with word times and their own voice detectors. It needs `pip install faster-whisper`.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from asrkit.cli.scoring import ScoreCommand
from asrkit.core.atomic import write_lines
from asrkit.data.audio.resampling import resample
from asrkit.inference import Transcriber
from asrkit.inference.downloads import fetch_files

RATE = 16000
_PAUSE_SECONDS = (0.1, 0.5, 1.0, 3.0)
_MARGIN_SECONDS = 0.5
"""A word counts as invented if its middle is this far within the music or the silence."""

TimedWords = list[tuple[str, float]]


def _clips(folder: Path, count: int) -> list[tuple[np.ndarray, str]]:
    """Return the samples and texts of evenly spaced utterances."""
    listed = [
        (listing.with_name(f"{key}.flac"), text)
        for listing in sorted(folder.rglob("*.trans.txt"))
        for key, text in (line.split(maxsplit=1) for line in listing.read_text().splitlines())
    ]
    chosen = (listed[index * len(listed) // count] for index in range(count))
    return [(soundfile.read(path, dtype="float32")[0], text) for path, text in chosen]


def _recording(clips: Sequence[np.ndarray], music: Path) -> tuple[np.ndarray, list[tuple[float, float]]]:
    """Return the clips with pauses and interludes between them, and the span of each interlude in seconds."""
    rng = np.random.default_rng(0)
    interludes = [np.zeros(60 * RATE), rng.normal(0, 0.003, 60 * RATE)]
    for path in sorted(music.glob("*.wav")):
        piece, rate = soundfile.read(path, dtype="float32", always_2d=True)
        interludes.append(resample(piece.mean(1), rate, RATE))
    places = {(index + 1) * len(clips) // len(interludes) - 1: each for index, each in enumerate(interludes)}
    parts = []
    spans = []
    for index, clip in enumerate(clips):
        parts += [clip, rng.normal(0, 0.0005, round(rng.choice(_PAUSE_SECONDS) * RATE))]
        if index in places:
            start = sum(map(len, parts)) / RATE
            parts.append(places[index])
            spans.append((start, start + len(parts[-1]) / RATE))
    return np.concatenate(parts, dtype=np.float32), spans


def _print_wer(name: str, refs: Sequence[str], hyps: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as work:
        paths = Path(work, "ref.txt"), Path(work, f"{name}.txt")
        for path, texts in zip(paths, (refs, hyps)):
            write_lines(path, (f"{index} {text}" for index, text in enumerate(texts)))
        ScoreCommand(ref=paths[0], hyp=paths[1], normalize=True).run()


def _peer(model: Any, language: str | None, **options: Any) -> Callable[[np.ndarray], TimedWords]:
    def transcribe(samples: np.ndarray) -> TimedWords:
        segments, _ = model.transcribe(samples, language, word_timestamps=True, **options)
        return [(word.word, (word.start + word.end) / 2) for each in segments for word in each.words]

    return transcribe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("librispeech", type=Path, help="a part, such as LibriSpeech/dev-clean-2")
    parser.add_argument("music", type=Path, help="a folder of WAV files")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--clips", type=int, default=100)
    parser.add_argument("--language", help="if unset, both programs detect it")
    parser.add_argument("--runs", nargs="+", default=["clips", "asrkit", "greedy", "batched", "beam"])
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    clips, refs = zip(*_clips(args.librispeech, args.clips))
    recording, interludes = _recording(clips, args.music)
    seconds = sum(end - start for start, end in interludes)
    print(f"{len(recording) / RATE:.0f} s, of which {seconds:.0f} s are music and silence")
    ours = Transcriber(args.model, language=args.language)
    ours.transcribe(clips[0], RATE)
    if "clips" in args.runs:
        _print_wer("asrkit-on-the-clips", refs, [ours.transcribe(clip, RATE).text for clip in clips])

    network: Any = ours.model.network
    given = fetch_files(args.model, ["tokenizer.json", "preprocessor_config.json"])
    files = [
        *network.convert_weights("int8").iterdir(),
        given / "tokenizer.json",
        given / "preprocessor_config.json",
    ]
    peer = WhisperModel("peer", "cpu", cpu_threads=1, files={path.name: path.read_bytes() for path in files})
    _peer(peer, args.language, vad_filter=True, beam_size=1)(clips[0])
    systems = {
        "asrkit": lambda samples: [
            (word.text, (word.start + word.end) / 2) for word in ours.transcribe(samples, RATE).words
        ],
        "greedy": _peer(peer, args.language, vad_filter=True, beam_size=1),
        "batched": _peer(BatchedInferencePipeline(peer), args.language, beam_size=1),
        "beam": _peer(peer, args.language, vad_filter=True),
        "no-vad": _peer(peer, args.language, beam_size=1),
    }
    for name in filter(args.runs.__contains__, systems):
        started = time.process_time()
        words = systems[name](recording)
        taken = time.process_time() - started
        invented = [
            text
            for text, middle in words
            if any(start + _MARGIN_SECONDS < middle < end - _MARGIN_SECONDS for start, end in interludes)
        ]
        label = name if name == "asrkit" else f"faster-whisper-{name}"
        _print_wer(label, [" ".join(refs)], [" ".join(text for text, _ in words)])
        print(f"{label}: {taken:.1f} CPU s; {len(invented)} invented words {invented[:10]}", flush=True)


if __name__ == "__main__":
    main()
