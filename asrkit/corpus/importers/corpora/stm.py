"""NIST's STM files, as in TED-LIUM and Switchboard: RECORDING CHANNEL SPEAKER START END <LABELS> WORD ..."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from asrkit.corpus.importers.clips import LOUDEST, Audio, Clip, custom_json, seconds
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.lines import filled_lines, readable_lines
from asrkit.corpus.importers.paths import AudioFinder
from asrkit.lang.text.stm import NOT_SCORED, split_stm_line

_CHANNELS = {"A": 0, "B": 1, "2": 1}
"""1 is also what a recording of one channel says, so there the loudest is taken."""
_CLITIC = re.compile(r"(?<=\w) (?='(?:s|t|d|m|re|ve|ll)\b)", re.I)
"""TED-LIUM writes "it 's"."""
_OPTIONAL_WORD = re.compile(r"\((\S+)\)")
"""It is said, though a recogniser may leave it out."""
_DETAILS = {
    "audio": "each line's first field, sought by that name",
    "speaker": "the third field",
    "times": "the fourth and fifth fields, in seconds",
    "text": "the rest, without labels, <sil> and the numbers of pronunciations",
}


def _plain_text(text: str) -> str:
    return _CLITIC.sub("", _OPTIONAL_WORD.sub(r"\1", text))


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(";;")


def _clip(line: str, place: str, finder: AudioFinder, has_two_sides: bool) -> Clip:
    recording, side, speaker, start, end, labels, text = split_stm_line(line)
    channel = _CHANNELS.get(side.upper(), LOUDEST)
    if side == "1" and has_two_sides:
        channel = 0
    return Clip(
        audio=Audio(finder.locate(recording)),
        text=_plain_text(text),
        place=place,
        speaker=speaker,
        start=seconds(start),
        end=seconds(end),
        channel=channel,
        custom=custom_json({"labels": labels}),
    )


def read_stm(path: Path, split: str, job: ImportJob) -> Iterator[Clip]:
    reading = job.readings.add(path, "NIST's STM", _DETAILS)
    heads = [line.text.split()[:2] for line in filled_lines(path) if line.text and not _is_comment(line.text)]
    has_two_sides = any(head[1:] == ["2"] for head in heads)
    finder = AudioFinder(path, job)
    finder.adapt_to(list(itertools.islice(dict.fromkeys(head[0] for head in heads), 40)))
    for line in readable_lines(path, job.report):
        place = f"{path}:{line.number}"
        if _is_comment(line.text):
            continue
        if NOT_SCORED in line.text.lower():
            job.readings.pass_over(place, "the stretch is marked as not to be scored")
            continue
        try:
            yield _clip(line.text, place, finder, has_two_sides)._replace(split=split, reading=reading.number)
        except ValueError as error:
            job.report("unreadable line", place, str(error))
