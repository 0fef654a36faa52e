"""What every importer yields, and the values that a clip holds."""

from __future__ import annotations

import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

from asrkit.data.audio.shards import read_member

WHOLE = -1.0
"""As a clip's end: the end of its recording."""
LOUDEST = -1
"""As a clip's channel: the one on which its speaker is loudest."""

_CHANNELS = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_SPLITS = {
    "train": "train",
    "training": "train",
    "dev": "tuning",
    "devel": "tuning",
    "val": "tuning",
    "valid": "tuning",
    "validation": "tuning",
    "tuning": "tuning",
    "test": "test",
    "testing": "test",
    "eval": "test",
}


class Audio(NamedTuple):
    """A file, or what gives one."""

    path: str = ""
    offset: int = 0
    size: int = 0
    member: str = ""
    """These three are the bytes and the name of one member of a shard, such as a tar file."""
    command: str = ""
    """It writes audio to standard output, and runs in the folder `path`."""
    cut: str = ""
    """The JSON of a cut that only lhotse can render, such as a mixture. `command` then shows its commands."""
    block: str = ""
    """The compressed `Block` of the shard within which `offset` counts, if there is one."""

    @property
    def place_in_shard(self) -> list[Any]:
        """The arguments of `read_member` after the path."""
        return [self.offset, self.size, self.block] if self.block else [self.offset, self.size]

    def read(self) -> bytes:
        """Return the bytes of a shard's member."""
        return read_member(self.path, *self.place_in_shard)

    def open(self) -> IO[bytes]:
        """Open the file or the shard's member."""
        return io.BytesIO(self.read()) if self.size else open(self.path, "rb")

    def __str__(self) -> str:
        if self.command:
            return f'the output of "{self.command}"'
        if self.cut:
            return "the cut's audio"
        if self.size:
            return f"{self.path}/{self.member}"
        return self.path


class Clip(NamedTuple):
    """A stretch of audio and what is said in it, not yet checked."""

    audio: Audio
    text: str
    place: str
    """The file and line that the text came from."""
    id: str = ""
    """Without one it is named after its audio."""
    speaker: str = ""
    start: float = 0.0
    end: float = WHOLE
    """In seconds."""
    channel: int = LOUDEST
    split: str = ""
    """train, tuning or test, if the corpus says."""
    custom: str = ""
    """The corpus's own further fields as a JSON object, so that a clip stays hashable."""
    reading: int = 0
    """The number of the `Reading` that gave it."""
    subset: str = ""
    """The name that gave the split, such as test-clean."""
    language: str = ""
    corpus: str = ""
    """The name of its corpus, where there are several."""
    origin: str = ""
    """The id of the utterance that it is a copy of, if the corpus says, as Kaldi's utt2uniq does."""


Report = Callable[[str, str, str], None]
"""Takes a problem's kind, which is a key of `checking.problems.KINDS`, its place and its cause."""


def custom_json(fields: Mapping[str, Any]) -> str:
    """Return `Clip.custom` for some fields. Those without a value are not kept.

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
    """Return the split that the first telling name stands for, or "".

    >>> split_named("metadata", "cuts_dev-clean"), split_named("latest")
    ('tuning', '')
    """
    for name in names:
        words = re.findall("[a-z]+", name.lower())
        splits = {_SPLITS[word] for word in words if word in _SPLITS}
        if "train" in splits:
            return "train"
        if splits:
            return min(splits)
    return ""


def seconds(value: Any) -> float:
    """Return a number with a decimal point or comma, or a clock's time, in seconds.

    >>> seconds("1,5"), seconds("01:02:03,250")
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
        raise ValueError(f'"{value}" is no time. Give seconds, such as 12.5.')
    return total


def channel_named(name: Any) -> int:
    """Return the channel, from 0, that a number, A or B, or left or right stands for."""
    text = str(name).strip().lower()
    if text.isdecimal() and len(text) < 4:
        return int(text)
    if text not in _CHANNELS:
        raise ValueError(f'"{name}" is no channel. Give a number from 0, A or B, or left or right.')
    return _CHANNELS[text]
