"""`Clip`, which every importer yields, and parsers for its times, channel and split."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.data.audio.shards import read_member

WHOLE = -1.0
"""The `end` of a clip that runs to the end of its recording."""
LOUDEST = -1
"""The `channel` of a clip that names none. The check chooses the one on which its speaker is loudest."""
COPY_FOLDER = "unpacked"
COPY_ENDING = ".asrkit-copy"
"""Audio that cannot be read in place from its shard is copied into one file with this ending, in that folder."""

_CHANNELS = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_SPLIT_NAMES = {
    "train": {"train", "training"},
    "test": {"test", "testing", "eval"},
    "tuning": {"dev", "devel", "val", "valid", "validation", "tuning"},
}


class Audio(NamedTuple):
    """Where a recording is: a file, a member of a shard, the output of a command, or a lhotse cut."""

    path: str = ""
    offset: int = 0
    size: int = 0
    member: str = ""
    """For a member of a shard, such as a tar file: its offset and size in bytes, and its name."""
    command: str = ""
    """A shell command that writes the audio to standard output. It runs in the folder `path`."""
    cut: str = ""
    """The JSON of a cut that only lhotse can render, such as a mixture. `command` then shows its commands."""
    block: str = ""
    """In a compressed shard, the `Block` that holds the member. `offset` then counts from the block's start."""

    @property
    def place_in_shard(self) -> list[Any]:
        """The arguments of `read_member` after the path."""
        return [self.offset, self.size, self.block] if self.block else [self.offset, self.size]

    def read(self) -> bytes:
        """Return the bytes of a shard's member."""
        return read_member(self.path, *self.place_in_shard)

    def source(self) -> Path | bytes:
        """Return what the audio reader takes: the file, or the bytes of the shard's member."""
        return self.read() if self.size else Path(self.path)

    def __str__(self) -> str:
        if self.command:
            return f'the output of "{self.command}"'
        if self.cut:
            return "the cut's audio"
        if self.size:
            return f"{self.path}/{self.member}"
        return self.path


class Clip(NamedTuple):
    """An utterance as its corpus lists it, before it is checked against the audio."""

    audio: Audio
    text: str
    place: str
    """The file and line that the text came from."""
    id: str = ""
    """If empty, the utterance is named after its audio."""
    speaker: str = ""
    start: float = 0.0
    end: float = WHOLE
    """In seconds."""
    channel: int = LOUDEST
    split: str = ""
    """train, tuning or test, if the corpus says."""
    custom: str = ""
    """The corpus's other fields. They are a JSON object in a string, so that a clip stays hashable."""
    source: int = 0
    """The index of its `SourceSummary`. `read_corpus` sets it."""
    subset: str = ""
    """The name that gave the split, such as test-clean."""
    language: str = ""
    corpus: str = ""
    """The name of its corpus, where there are several."""
    origin: str = ""
    """The id of the utterance that it is a copy of, if the corpus says, as Kaldi's utt2uniq does."""


Report = Callable[[str, str, str], None]
"""Records a problem: its kind (a key of `checking.inventory.KINDS`), its file and line, and its cause."""


def custom_json(fields: Mapping[str, Any]) -> str:
    """Return the value of `Clip.custom` for these fields, without the empty ones.

    >>> custom_json({"age": 31, "accent": "", "snr": float("nan")})
    '{"age": 31}'
    """
    kept = {}
    for name, value in fields.items():
        is_nan = isinstance(value, float) and math.isnan(value)
        if value is not None and value != "" and not is_nan:
            kept[name] = value
    return json.dumps(kept, default=str) if kept else ""


def split_named(*names: str) -> str:
    """Return the split of the first name that has a word such as train, dev or test, or "" if none has.

    >>> split_named("metadata", "cuts_dev-clean"), split_named("latest")
    ('tuning', '')
    """
    for name in names:
        words = re.findall("[a-z]+", name.lower())
        for split, synonyms in _SPLIT_NAMES.items():
            if not synonyms.isdisjoint(words):
                return split
    return ""


def parse_seconds(value: Any) -> float:
    """Return a number with a decimal point or comma, or HH:MM:SS, in seconds.

    >>> parse_seconds("1,5"), parse_seconds("01:02:03,250")
    (1.5, 3723.25)
    """
    parts = unicodedata.normalize("NFKC", str(value)).replace(",", ".").split(":")
    total = 0.0
    try:
        for part in parts:
            total = 60 * total + float(part)
    except ValueError:
        total = math.nan
    if not abs(total) < 1e12 or len(parts) > 3:
        raise ValueError(f'"{value}" is not a time. Give seconds, such as 12.5.')
    return total


def parse_channel(name: Any) -> int:
    """Return the channel, from 0, that a number, A or B, or left or right stands for."""
    text = str(name).strip().lower()
    if text.isdecimal() and len(text) < 4:
        return int(text)
    if text not in _CHANNELS:
        raise ValueError(f'"{name}" is not a channel. Give a number from 0, A or B, or left or right.')
    return _CHANNELS[text]
