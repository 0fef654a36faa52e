"""What a column's name says about it. A name is only a first sign: `columns` tests it against the values."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

_NAMES = {
    "audio": (
        "audiofilepath audiopath audiofile audiofilename wavfilename wavpath wavfile filepath filename path "
        "audio wav file clip recording"
    ),
    "text": (
        "normalizedtext normalizedtranscription normalizedtranscript normedtext textnormalized text sentence "
        "transcript transcription wrd words caption rawtext rawtranscription originaltext textoriginal"
    ),
    "speaker": "speaker speakerid speakername spkid spk clientid",
    "id": "id uttid utteranceid utt key",
    "channel": "channel channelselector",
    "split": "split set subset partition",
    "language": "language lang locale",
}
"""The likeliest first, without case, spaces and punctuation."""
_VAGUE_TEXT_NAMES = ("label", "utterance")
_TIME_ROLES = {
    "start": "start begin beginning onset offset",
    "end": "end stop finish",
    "duration": "duration dur",
}
_VAGUE_TIME_ROLES = {
    "start": "from tmin xmin stime",
    "end": "to tmax xmax etime",
    "duration": "length",
}
_UNIT_NAMES = {
    "s": "s sec secs second seconds",
    "ms": "ms msec msecs milli millis millisecond milliseconds",
    "cs": "cs",
    "min": "min mins minutes",
    "samples": "sample samples",
    "frames": "frame frames",
}


class Meaning(NamedTuple):
    role: str
    rank: int = 0
    """Of two columns with one role, that of the lower rank is likelier."""
    is_vague: bool = False
    """Other things go by this name too."""
    unit: str = ""
    """Of a time, if the name gives one."""


def _inverted(words_by_key: dict[str, str]) -> dict[str, str]:
    return {word: key for key, words in words_by_key.items() for word in words.split()}


_TIME_WORDS = _inverted(_TIME_ROLES)
_VAGUE_TIME_WORDS = _inverted(_VAGUE_TIME_ROLES)
_UNIT_WORDS = _inverted(_UNIT_NAMES)
_UNIT = "|".join(_UNIT_WORDS)
_TIME_NAME = re.compile(
    rf"(?:seg|segment|utt|utterance|clip|audio|time|t|(?P<unit_before>{_UNIT}))??"
    rf"(?P<word>{'|'.join([*_TIME_WORDS, *_VAGUE_TIME_WORDS])})"
    rf"(?:time|timestamp|offset|ts|at|pos|index|idx)?(?:in)?(?P<unit_after>{_UNIT})?"
)


def plain_name(name: str) -> str:
    """Return a name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


@functools.lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning | None:
    """Return the role that a name suggests.

    >>> meaning_of("File Name").role, meaning_of("Begin Time (ms)"), meaning_of("up_votes")
    ('audio', Meaning(role='start', rank=0, is_vague=False, unit='ms'), None)
    """
    plain = plain_name(re.sub(r"\.\d+$", "", name))  # text.2 is a second column called text
    for role, names in _NAMES.items():
        if plain in names.split():
            return Meaning(role, names.split().index(plain))
    if plain in _VAGUE_TEXT_NAMES:
        return Meaning("text", is_vague=True)
    match = _TIME_NAME.fullmatch(plain)
    if match is None:
        return None
    unit = _UNIT_WORDS.get(match["unit_before"] or match["unit_after"], "")
    if match["word"] in _VAGUE_TIME_WORDS:
        return Meaning(_VAGUE_TIME_WORDS[match["word"]], is_vague=True, unit=unit)
    return Meaning(_TIME_WORDS[match["word"]], unit=unit)


def role_of(name: str) -> str:
    meaning = meaning_of(name)
    return meaning.role if meaning else ""
