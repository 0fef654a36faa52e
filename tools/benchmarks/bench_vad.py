#!/usr/bin/env python3
"""What the voice detector costs and saves: in noise, in music, on short clips and on an hour of speech."""

from __future__ import annotations

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile
import torch

from asrkit.core.atomic import write_lines
from asrkit.data.audio.resampling import resample
from asrkit.inference import Model, Transcriber
from asrkit.scoring.error_rates import count_pairs

RATE = 16000
_DIGITS = ("ZERO", "OH", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE")
_MARGIN_SECONDS = 0.06


def _librispeech(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    for listing in sorted(folder.rglob("*.trans.txt")):
        for key, *words in map(str.split, listing.read_text().splitlines()):
            yield listing.with_name(f"{key}.flac"), words


def _wer(model: Transcriber, clips: Sequence[np.ndarray], refs: Sequence[Sequence[str]]) -> float:
    return count_pairs(refs, [model.transcribe(clip, RATE).text.split() for clip in clips]).rate


def noise(args: argparse.Namespace) -> None:
    """MODEL LIBRISPEECH_PART: the WER in white noise at 5 dB."""
    rng = np.random.default_rng(0)
    clips = []
    refs = []
    for path, words in list(_librispeech(args.input))[:: args.every]:
        samples, _ = soundfile.read(path, dtype="float32")
        clips.append(
            samples + rng.normal(0, samples.std() * 10 ** (-5 / 20), len(samples)).astype(np.float32)
        )
        refs.append(words)
    for vad in (True, False):
        wer = _wer(Transcriber(args.model, vad=vad), clips, refs)
        print(f"vad {vad}: WER {wer:.2f} on {sum(map(len, refs))} words", flush=True)


def music(args: argparse.Namespace) -> None:
    """MODEL FOLDER: the words in 10 s each of a piece of music, of silence and of noise."""
    models = {vad: Transcriber(args.model, vad=vad) for vad in (True, False)}
    hiss = np.random.default_rng(0).normal(0, 0.05, 10 * RATE)
    for path in sorted(args.input.glob("*.wav")):
        piece, rate = soundfile.read(path, dtype="float32")
        piece = resample(piece, rate, RATE)
        samples = np.concatenate([piece[: 10 * RATE], np.zeros(10 * RATE), hiss], dtype=np.float32)
        counts = {vad: len(model.transcribe(samples, RATE).words) for vad, model in models.items()}
        in_whole_piece = len(models[True].transcribe(piece, RATE).words)
        print(
            f"{path.stem}: {counts[True]} words, {counts[False]} without vad; {in_whole_piece} in the whole piece"
        )


def digits(args: argparse.Namespace) -> None:
    """MODEL AN4 --output-dir D: cut AN4's digits into clips by MODEL's alignment, as a corpus for asrkit new."""
    model = Transcriber(args.model)
    rows = ["path,text,speaker"]
    args.output_dir.mkdir(parents=True, exist_ok=True)
    names = (args.input / "etc" / "an4_train.fileids").read_text().split()
    lines = (args.input / "etc" / "an4_train.transcription").read_text().splitlines()
    for name, line in zip(names, lines):
        words = [word for word in line.split() if word[0] not in "<("]
        if not set(words) <= set(_DIGITS):
            continue
        path = args.input / "wav" / f"{name}.wav"
        samples, _ = soundfile.read(path, dtype="float32")
        for index, word in enumerate(model.align(samples, " ".join(words), RATE).words):
            first = max(0, round((word.start - 2 * _MARGIN_SECONDS) * RATE))
            last = round((word.end + _MARGIN_SECONDS) * RATE)
            soundfile.write(args.output_dir / f"{path.stem}-{index}.wav", samples[first:last], RATE)
            rows.append(f"{path.stem}-{index}.wav,{word.text},{path.parent.name}")
    write_lines(args.output_dir / "metadata.csv", rows)


def clips(args: argparse.Namespace) -> None:
    """EXP: the WER on a run's test sets through decode.py, and through transcribe with quiet around each clip."""
    run = Model.load(args.model)
    prepared = run.prepared_sets
    pipeline = run.tune(run.build_pipeline())
    utterances = prepared.data.utterances(prepared.sets.test, with_audio=True)
    refs = [prepared.normalize(utterance.text) for utterance in utterances]
    results = pipeline.decode_all(prepared.compute_outputs(utterances, pipeline))
    counts = count_pairs(refs, [result.words for result in results])
    print(f"decode.py: WER {counts.rate:.2f} on {counts.words} words")

    bare = [resample(samples, rate, RATE) for samples, rate in (each.load_audio() for each in utterances)]
    hiss = np.random.default_rng(0).normal(0, 1e-4, RATE // 2).astype(np.float32)
    margins = {"nothing": hiss[:0], "0.5 s of zeros": np.zeros_like(hiss), "0.5 s of faint noise": hiss}
    for vad in (True, False):
        model = Transcriber(args.model, vad=vad)
        for name, margin in margins.items():
            padded = [np.concatenate([margin, clip, margin]) for clip in bare]
            print(f"transcribe, vad {vad}, {name} around: WER {_wer(model, padded, refs):.2f}", flush=True)


def hour(args: argparse.Namespace) -> None:
    """MODEL LIBRISPEECH_PART: the time for an hour of joined utterances, and the peak memory so far."""
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        ref = []
        with soundfile.SoundFile(file.name, "w", RATE, 1) as joined:
            for path, words in _librispeech(args.input):
                if joined.tell() < 3600 * RATE:
                    joined.write(soundfile.read(path)[0])
                    ref += words
        for vad in (False, True):
            model = Transcriber(args.model, vad=vad)
            model.transcribe(*soundfile.read(path, dtype="float32"))
            started = time.process_time()
            hyp = model.transcribe(file.name).text.split()
            seconds = time.process_time() - started
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(
                f"vad {vad}: {seconds:.0f} s, {megabytes:.0f} MB, WER {count_pairs([ref], [hyp]).rate:.2f}",
                flush=True,
            )
            del model


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run in (noise, music, digits, clips, hour):
        command = commands.add_parser(run.__name__, help=run.__doc__)
        command.set_defaults(run=run)
        command.add_argument("model")
        if run is not clips:
            command.add_argument("input", type=Path)
        if run is noise:
            command.add_argument("--every", type=int, default=20, help="take every nth utterance")
        if run is digits:
            command.add_argument("--output-dir", type=Path, required=True)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    args.run(args)


if __name__ == "__main__":
    main(sys.argv[1:])
