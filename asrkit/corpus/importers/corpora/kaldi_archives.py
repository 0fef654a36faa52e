"""Audio within a Kaldi archive, which a wav.scp names as ARCHIVE:OFFSET.

kaldiio is not used: it unpickles an entry that asks for it.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import IO

from asrkit.corpus.importers.clips import Audio
from asrkit.corpus.importers.job import member_name

_ENTRY = re.compile(r"(?:ark:)?(?P<archive>.+):(?P<offset>\d{1,18})")
_RIFF_HEADER = 8
"""Bytes: the word RIFF, and the size of the rest."""


def split_archive_entry(source: str) -> tuple[str, int] | None:
    """Return the archive and the offset, or None if `source` is a plain file.

    >>> split_archive_entry("data/wav.ark:73650"), split_archive_entry("C:/a.wav")
    (('data/wav.ark', 73650), None)
    """
    match = _ENTRY.fullmatch(source)
    return (match["archive"], int(match["offset"])) if match else None


def _extent(stream: IO[bytes], offset: int) -> tuple[int, int, str]:
    """Return where an entry's audio file begins, its bytes, and its ending."""
    stream.seek(offset)
    head = stream.read(20)
    if head.startswith(b"RIFF"):
        return offset, _RIFF_HEADER + int.from_bytes(head[4:8], "little"), ".wav"
    if head.startswith(b"AUDIO") and len(head) > 6:
        # ESPnet's form: one byte says how many bytes the size takes, and any audio file follows.
        size_end = 6 + head[5]
        return offset + size_end, int.from_bytes(head[6:size_end], "little"), ""
    if not head:
        raise ValueError("lies past the end of its archive. Copy the archive again.")
    if head.startswith(b"\0B"):
        raise ValueError("is a Kaldi matrix, such as features, and no audio. Give archives of WAV files.")
    raise ValueError("is no audio file. Is this the archive that the wav.scp was written for?")


def archived_audio(archive: Path, offset: int, key: str) -> Audio:
    """Return where the entry's audio lies. Raise ValueError, with the rest of a sentence, if it is no audio."""
    if not archive.is_file():
        return Audio(str(archive))
    with archive.open("rb") as stream:
        start, size, ending = _extent(stream, offset)
        if start + size > archive.stat().st_size:
            raise ValueError("breaks off at the end of its archive. Copy the archive again.")
        return Audio(str(archive.absolute()), start, size, member_name(key + ending))
