"""From a row of named values, of a table or of JSON Lines, to a clip."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from asrkit.data.importers.clips import Audio, Clip, channel_named, seconds, split_named
from asrkit.data.importers.paths import PathFinder

_NAMES = {
    "audio": "audiofilepath audiopath audiofile audiofilename wavfilename wavpath wavfile filepath filename path "
    "audio wav file clip recording",
    "text": "normalizedtext normalizedtranscription text sentence transcript transcription wrd words caption label",
    "speaker": "speaker speakerid speakername spkid spk clientid",
    "id": "id uttid utteranceid utt key",
    "start": "start starttime startsec startseconds offset begin",
    "end": "end endtime endsec endseconds stop",
    "duration": "duration",
    "channel": "channel channelselector",
    "split": "split set subset partition",
}
"""What a column may be called, the likeliest first, without case, spaces and punctuation."""


def _plain(name: str) -> str:
    return re.sub(r"\((s|sec|seconds)\)|[\W_]", "", name.lower())


def meanings(names: Iterable[str]) -> dict[str, str]:
    """Return the name that holds each field.

    >>> meanings(["Sentence", "up_votes", "File Name"])
    {'audio': 'File Name', 'text': 'Sentence'}
    """
    plain = {_plain(name): name for name in reversed(list(names))}
    found = {field: [plain[n] for n in known.split() if n in plain] for field, known in _NAMES.items()}
    return {field: candidates[0] for field, candidates in found.items() if candidates}


def clip_of(
    row: Mapping[str, Any], names: Mapping[str, str], find: PathFinder, place: str, split: str
) -> Clip:
    """Raise ValueError, with the cause, for a value that cannot be read."""
    values = {field: row.get(name) for field, name in names.items()}
    if nested := [names[field] for field, value in values.items() if isinstance(value, list | dict)]:
        raise ValueError(f"{nested[0]} must be a single value.")
    given = {
        field: text for field, value in values.items() if value is not None and (text := str(value).strip())
    }
    if "audio" not in given:
        raise ValueError("it names no audio file.")
    start, end = seconds(given.get("start", 0)), seconds(given.get("end", -1))
    if "start" in given and "duration" in given and "end" not in given:
        # Without a start, a duration only describes the file, and is often rounded.
        end = start + duration if (duration := seconds(given["duration"])) >= 0 else -1
    return Clip(
        Audio(find(given["audio"])),
        given.get("text", ""),
        place,
        given.get("id", ""),
        given.get("speaker", ""),
        start,
        end,
        channel_named(given["channel"]) if "channel" in given else -1,
        split_named(given.get("split", "")) or split,
    )
