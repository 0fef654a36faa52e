"""Copies of MP3 files in which a browser can seek.

In an MP3 file of variable bit rate a browser guesses a time's place, and misses it by seconds. The same packets in a
Matroska file have an index. Nothing is encoded again.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path

import av

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import some
from asrkit.core.fingerprint import fingerprint
from asrkit.data.audio.containers import ByteRange, open_container

_MOST_BYTES = 2**30
_log = logging.getLogger(__name__)


def _has_variable_bit_rate(path: Path) -> bool:
    with path.open("rb") as stream, open_container(ByteRange(stream)) as source:
        if source.format.name != "mp3":
            return False
        sizes = (packet.size for packet in source.demux(audio=0) if packet.size)
        first = next(sizes, 0)
        return any(abs(size - first) > 1 for size in sizes)  # a frame may have one byte of padding


def _write_matroska(path: Path, copy: Path) -> None:
    with (
        path.open("rb") as stream,
        open_container(ByteRange(stream)) as source,
        atomic_path(copy) as partial,
        partial.open("wb") as output,
        av.open(output, "w", format="matroska") as target,
    ):
        track = target.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux(audio=0):
            if packet.size:
                packet.stream = track
                target.mux(packet)


def write_seekable_copies(paths: Iterable[Path], folder: Path) -> dict[Path, Path]:
    """Copy those of the files that need it into `folder`, up to 1 GiB in all, and return each one's copy."""
    copies = {}
    uncopied = []
    free = _MOST_BYTES
    for path in dict.fromkeys(paths):
        try:
            if path.suffix.lower() != ".mp3" or not _has_variable_bit_rate(path):
                continue
            if path.stat().st_size > free:
                uncopied.append(path)
                continue
            # With an ending of AUDIO_ENDINGS, a later command would take the copy for a recording.
            copy = folder / f"{fingerprint(str(path.absolute()))}.matroska"
            _write_matroska(path, copy)
        except av.FFmpegError:
            uncopied.append(path)
            continue
        copies[path] = copy
        free -= copy.stat().st_size
    if uncopied:
        _log.warning(
            f"the page may play {some(uncopied)} from the wrong place: a browser cannot seek exactly in an MP3 file "
            "of variable bit rate, and only the first GiB of undamaged ones is copied for it"
        )
    return copies
