"""The input of one size, taken evenly from a prepared corpus. A size is a factor on every count."""

from __future__ import annotations

import gzip
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from asrkit.core.atomic import write_lines
from asrkit.data.data_dir import DataDir

_UTTERANCES = 2
_CORPUS_UTTERANCES = 10
_SCORED_WORDS = 10_000
_LM_SENTENCES = 100
_SHORT_SECONDS = 3


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    return [items[index] for index in np.linspace(0, len(items) - 1, count).astype(int)]


def write_inputs(folder: Path, data: DataDir, size: int) -> None:
    """Write the audio and the texts that the rows read. The audio is the test set's."""
    utterances = data.utterances(data.sets().test, with_audio=True)
    for name, count in {"clips": _UTTERANCES, "corpus": _CORPUS_UTTERANCES}.items():
        for each in _spread(utterances, size * count):
            write_lines(folder / name / f"{each.id}.txt", [each.text])
            soundfile.write(folder / name / f"{each.id}.wav", *each.load_audio())
    clips = sorted(folder.glob("clips/*.wav"))
    samples = np.concatenate([soundfile.read(path)[0] for path in clips])
    rate = soundfile.info(clips[0]).samplerate
    soundfile.write(folder / "long.wav", samples, rate)
    soundfile.write(folder / "short.wav", np.resize(samples, size * _SHORT_SECONDS * rate), rate)
    write_lines(folder / "long.txt", [path.with_suffix(".txt").read_text().strip() for path in clips])

    texts = data.texts(data.sets().train)
    write_lines(folder / "text.txt", _spread(texts, size * _LM_SENTENCES))
    generator = random.Random(0)
    words = generator.choices(" ".join(texts).split(), k=size * _SCORED_WORDS)
    write_lines(folder / "ref.txt", [" ".join(["id", *words])])
    wrong = (generator.choice(words) if generator.random() < 0.2 else word for word in words)
    write_lines(folder / "hyp.txt", [" ".join(["id", *wrong])])


def link_run(folder: Path, exp: Path, data: DataDir, size: int) -> None:
    """Make exp/ and data/ in `folder` from links, with no cache, and with a few utterances in each set."""
    small = DataDir(folder / "data")
    for name in data.sets().names:
        small.cuts_path(name).parent.mkdir(parents=True, exist_ok=True)
        cuts = gzip.decompress(data.cuts_path(name).read_bytes()).splitlines(keepends=True)
        small.cuts_path(name).write_bytes(gzip.compress(b"".join(_spread(cuts, size * _UTTERANCES))))
    copies = {exp: folder / "exp", data.folder: small.folder}
    copies |= {each: small.folder / each.name for each in data.folder.glob("lang_*")}
    for source, copy in reversed([*copies.items(), (data.folder / "features", small.folder / "features")]):
        copy.mkdir(exist_ok=True)
        for path in source.iterdir():
            if path.name not in ("cache", "decode", ".lock") and not (copy / path.name).exists():
                (copy / path.name).symlink_to(path)
