"""Preparing AN4, as it is and with its utterances joined to the length of LibriSpeech's."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile

from asrkit.recipe import Transcript, prepare_main
from local import an4
from tools.gpu_check.parts import AN4_RECIPE, Figure, Setting

_RATE = 16000
_LONG_SECONDS = 12.0
"""An utterance is closed when it has reached this. Most of LibriSpeech's last 12 to 16 s."""
_SMALL_SET = 8
"""Utterances of each set that a run on the CPU takes."""


def _joined(transcripts: Sequence[Transcript], seconds: float) -> Iterator[tuple[str, np.ndarray, str]]:
    """Yield the speaker, samples and text of consecutive utterances that together last `seconds` or more."""
    pieces = []
    texts = []
    for transcript in transcripts:
        pieces.append(soundfile.read(transcript.audio, dtype="float32")[0])
        texts.append(transcript.text or "")
        if sum(map(len, pieces)) >= seconds * _RATE or transcript is transcripts[-1]:
            yield transcript.speaker, np.concatenate(pieces), " ".join(texts)
            pieces = []
            texts = []


def _write_set(root: Path, name: str, transcripts: Sequence[Transcript], seconds: float) -> None:
    file_ids = []
    lines = []
    for number, (speaker, samples, text) in enumerate(_joined(transcripts, seconds)):
        key = f"{name}{number}-{speaker}"
        folder = root / "wav" / speaker
        folder.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"{key}.wav", samples, _RATE)
        file_ids.append(f"{speaker}/{key}\n")
        lines.append(f"{text} ({key})\n")
    (root / "etc" / f"an4_{name}.fileids").write_text("".join(file_ids))
    (root / "etc" / f"an4_{name}.transcription").write_text("".join(lines))


def _write_corpus(setting: Setting, root: Path, seconds: float) -> Path:
    """Write a corpus in AN4's layout to `root`, and return that."""
    corpus = an4.read(setting.corpus_dir, an4.Config())
    (root / "etc").mkdir(parents=True)
    for path in (corpus.lexicon, corpus.phones):
        assert path is not None
        shutil.copyfile(path, root / "etc" / path.name)
    most = _SMALL_SET if setting.cpu else None
    _write_set(root, "train", corpus.train["train"][:most] + corpus.tuning["held-out"][:most], seconds)
    _write_set(root, "test", corpus.test["test"][:most], seconds)
    return root


def _write_noise(folder: Path) -> Path:
    folder.mkdir()
    soundfile.write(folder / "noise.wav", np.random.default_rng(0).normal(0, 0.1, 60 * _RATE), _RATE)
    return folder


def _prepare(corpus_dir: Path, data_dir: Path, *flags: object) -> None:
    argv = ["--corpus-dir", corpus_dir, "--data-dir", data_dir, "--stage", 1, "--num-jobs", 1, *flags]
    prepare_main(AN4_RECIPE, an4, an4.Config, [str(word) for word in argv])


def prepare_an4(setting: Setting) -> Iterator[Figure]:
    """Make `an4-data` in the work folder."""
    corpus_dir = setting.corpus_dir
    if setting.cpu:
        corpus_dir = _write_corpus(setting, setting.work_dir / "small-corpus", seconds=0)
    _prepare(corpus_dir, setting.work_dir / "an4-data")
    yield Figure("prepared", "a few utterances of AN4" if setting.cpu else "AN4")


def prepare_long(setting: Setting) -> Iterator[Figure]:
    """Make `long-data` in the work folder, with noise to mix in."""
    seconds = 1.0 if setting.cpu else _LONG_SECONDS
    corpus_dir = _write_corpus(setting, setting.work_dir / "long-corpus", seconds)
    noise_dir = _write_noise(setting.work_dir / "noise")
    _prepare(corpus_dir, setting.work_dir / "long-data", "--musan-dir", noise_dir)
    yield Figure("prepared", f"AN4 joined into utterances of {seconds:.0f} s or more")
