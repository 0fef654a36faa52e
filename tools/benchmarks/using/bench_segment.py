#!/usr/bin/env python3
"""Join a LibriSpeech set's chapters, drop a tenth of their sentences from the text, add a tenth, and segment that.

With --changed, that share of the text's sentences also lacks one short word, has one more, or has another in its place.
"""

from __future__ import annotations

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import soundfile

from asrkit.data.utterances import read_manifest

_ASRKIT = [sys.executable, "-c", "from asrkit.cli import main; main()"]
_RATE = 16000
_SHARE = 0.1
_SHORT_LETTERS = 3


class _Sentence(NamedTuple):
    text: str
    start: float
    end: float
    is_written: bool


def _transcripts(speech: Path) -> dict[Path, str]:
    return {
        path.with_name(f"{key}.flac"): text
        for path in sorted(speech.rglob("*.trans.txt"))
        for key, text in (line.split(maxsplit=1) for line in path.read_text().splitlines())
    }


def _changed(text: str, short_words: Sequence[str], draw: random.Random) -> str:
    words = text.split()
    short = [index for index, word in enumerate(words) if len(word) <= _SHORT_LETTERS]
    change = draw.choice(["delete", "insert", "replace"]) if short else "insert"
    if change == "insert":
        words.insert(draw.randrange(len(words) + 1), draw.choice(short_words))
    else:
        index = draw.choice(short)
        old = words.pop(index)
        if change == "replace":
            words.insert(index, draw.choice([word for word in short_words if word != old]))
    return " ".join(words)


def _join(
    texts: dict[Path, str], others: Sequence[str], hours: float, changed: float, folder: Path
) -> list[_Sentence]:
    """Write all.flac and all.txt. A set that is too short for `hours` is repeated."""
    draw = random.Random(0)
    unwritten = set(draw.sample(list(texts), round(_SHARE * len(texts))))
    changes = random.Random(1)
    counts = Counter(word for text in others for word in text.split() if len(word) <= _SHORT_LETTERS)
    short_words = [word for word, _ in counts.most_common(30)]
    sentences: list[_Sentence] = []
    lines = []
    with soundfile.SoundFile(folder / "all.flac", "w", _RATE, 1) as joined:
        for path in itertools.cycle(texts) if hours else texts:
            start = joined.frames / _RATE
            if hours and start > 3600 * hours:
                break
            joined.write(soundfile.read(path, dtype="int16")[0])
            sentences.append(_Sentence(texts[path], start, joined.frames / _RATE, path not in unwritten))
            if path not in unwritten:
                is_changed = changes.random() < changed
                lines.append(_changed(texts[path], short_words, changes) if is_changed else texts[path])
            if draw.random() < _SHARE:
                lines.append(draw.choice(others))
    (folder / "all.txt").write_text("".join(f"{line.capitalize()}.\n" for line in lines))
    return sentences


def _is_right(text: str, start: float, end: float, sentences: Sequence[_Sentence]) -> bool:
    """Return whether `text` is a run of the words there, and reaches to each end of a sentence that the audio does."""
    margin = 0.15
    own = [each for each in sentences if each.start < end - margin and each.end > start + margin]
    said = f" {' '.join(each.text for each in own)} "
    if start < own[0].start + margin and not said.startswith(f" {text} "):
        return False
    if end > own[-1].end - margin and not said.endswith(f" {text} "):
        return False
    return f" {text} " in said


def _report(folder: Path, sentences: Sequence[_Sentence]) -> None:
    kept = [
        (entry["text"], entry["start"], entry["start"] + entry["duration"])
        for entry in read_manifest(folder / "supervisions.jsonl.gz")
    ]
    usable = [each for each in sentences if each.is_written]
    seconds = sum(
        max(0, min(end, each.end) - max(start, each.start)) for _, start, end in kept for each in usable
    )
    words = sum(len(text.split()) for text, _, _ in kept) / sum(len(each.text.split()) for each in usable)
    wrong = sum(not _is_right(*segment, sentences) for segment in kept)
    print(
        f"kept {seconds / sum(each.end - each.start for each in usable):.1%} of the usable audio and {words:.1%} of "
        f"its words; {wrong} of {len(kept):,} segments ({wrong / len(kept):.1%}) have a wrong word"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("speech", type=Path)
    parser.add_argument("other", type=Path, help="another set, whose sentences are added")
    parser.add_argument("--hours", type=float, default=0, help="by default, the whole set once")
    parser.add_argument("--changed", type=float, default=0, help="a share of the sentences, from 0 to 1")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        others = [*_transcripts(args.other).values()]
        sentences = _join(_transcripts(args.speech), others, args.hours, args.changed, folder)
        files: list[str | Path] = [folder / "all.flac", folder / "all.txt", "--output-dir", folder / "out"]
        process = subprocess.Popen([*_ASRKIT, "segment", args.model, *files])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("segment failed")
        _report(folder / "out", sentences)
    seconds = usage.ru_utime + usage.ru_stime
    duration = sentences[-1].end
    print(
        f"{duration / 3600:.1f} h in {seconds / duration:.4f} of real time and {usage.ru_maxrss * 1024 / 1e6:,.0f} MB"
    )


if __name__ == "__main__":
    main()
