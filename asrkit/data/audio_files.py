"""Opening audio for one pass from start to end, whatever its header says of its length."""

from __future__ import annotations

import io
import os
import re
import shutil
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

import soundfile

_UNKNOWN_SIZE = 0x7FFF0000
"""Programs that stream a WAV write 0, or about 2³¹ or 2³², as its size."""
_SIZE_NOTE = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.M)


class SequentialFile(soundfile.SoundFile):
    """soundfile seeks after every read, which upsets an MP3's decoder and fails on a FLAC of unknown length."""

    header_frames = 0
    """How far a plain reader would get."""
    truncated = False
    """The header, or the lack of a last page, shows that the end is missing."""

    def seekable(self) -> bool:
        return False


def _opened(source: Path | bytes) -> IO[bytes]:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def _piped(source: Path | bytes, start: int) -> int:
    reading, writing = os.pipe()

    def feed() -> None:
        with suppress(OSError), open(writing, "wb") as pipe, _opened(source) as stream:
            stream.seek(start)
            shutil.copyfileobj(stream, pipe)

    threading.Thread(target=feed, daemon=True).start()
    return reading


def _mp3_header(stream: IO[bytes]) -> tuple[int, int | None]:
    """Return where the frames begin, and the bytes that a Xing header promises, if there is one."""
    tag = stream.read(10)
    start = 10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(tag[6:])) if tag[:3] == b"ID3" else 0
    stream.seek(start)
    xing = re.search(rb"(?:Xing|Info)\0\0\0(.).{4}(.{4})", stream.read(64), re.S)
    return start, xing and int.from_bytes(xing[2], "big") * (xing[1][0] & 3 == 3)


def open_sequential(source: Path | bytes) -> SequentialFile:
    """Raise `soundfile.SoundFileError` if this is not audio."""
    file = SequentialFile(os.open(source, os.O_RDONLY) if isinstance(source, Path) else io.BytesIO(source))
    frames, notes = file.frames, file.extra_info
    truncated = "lacks an end-of-stream" in notes or any(
        int(real) + 4 < int(said) < _UNKNOWN_SIZE for said, real in _SIZE_NOTE.findall(notes)
    )
    if file.format == "MP3":
        with _opened(source) as stream:
            start, promised = _mp3_header(stream)
            truncated = stream.seek(0, os.SEEK_END) - start < 0.98 * (promised or 0)
        if (
            promised is None
        ):  # libsndfile would stop at a length guessed from the first frame, except on a pipe
            file.close()
            file = SequentialFile(_piped(source, start))
    elif file.format == "NIST":
        with _opened(source) as stream:
            count = re.search(rb"sample_count -i (\d+)", stream.read(1024))
        truncated = count is not None and frames * file.channels < int(count[1])
    elif file.format in ("WAV", "WAVEX") and not frames:
        with _opened(source) as stream:
            whole = stream.read().replace(b"data\0\0\0\0", b"data\xff\xff\xff\xff", 1)
        file.close()
        file = SequentialFile(io.BytesIO(whole))
    file.header_frames, file.truncated = frames, truncated
    return file
