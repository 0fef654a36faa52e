"""Audio from a pipe: any format that a file may have, or raw samples without a header."""

from __future__ import annotations

import io
import logging
import os
import re
import shutil
import signal
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.data.audio.containers import Pipe, open_container
from asrkit.data.audio.files import AudioFile
from asrkit.data.audio.stream import AudioSource, check_rate

_HEAD_BYTES = 8192
_SIGNATURE = re.compile(
    rb"RIF[FX]|RF64|BW64|riff|FORM|caff|NIST|\.snd|fLaC|OggS|ID3[\x02-\x04]|\x1aE\xdf\xa3|....ftyp|FLV\x01|#!AMR"
    rb"|0&\xb2u|wvpk|MAC |TTA1|\.RMF|\.SoX|ajkg|Creative|\x00\x00\x01\xba",
    re.DOTALL,
)
"""The first bytes of the formats whose header may be longer than `_HEAD_BYTES`. Others are found by decoding frames."""
_NEEDS_SEEKING = re.compile(rb"....ftyp|caff", re.DOTALL)
_LEAST_FRAMES = 3
_WAV_INTEGERS = 1
_WAV_FLOATS = 3
_UNKNOWN_SIZE = 2**32 - 1
_log = logging.getLogger(__name__)


@contextmanager
def open_pipe(
    pipe: io.BufferedReader,
    name: str,
    rate: int,
    is_live: bool,
    track: int | None = None,
    on_fault: Callable[[AsrkitError], None] | None = None,
) -> Iterator[AudioSource]:
    """Yield a pipe's audio. Raw samples are one channel at `rate`, of 16-bit integers or 32-bit floats.

    If `is_live`, the audio is handed on as it arrives, and can be read once. Otherwise it is first copied to a
    temporary file. MP4 and CAF are always copied, since their index may come last.
    """
    if pipe.isatty():
        raise AsrkitError(f"{name} is a terminal. Pipe audio into the command, or name a file.")
    check_rate(rate, name)
    parts = [pipe.read(_HEAD_BYTES)]
    while parts[-1] == bytes(_HEAD_BYTES):  # zeros are silence in any format of samples
        parts.append(pipe.read(_HEAD_BYTES))
    if len(parts) > 1 or not (_SIGNATURE.match(parts[0]) or _holds_frames(parts[0])):
        parts.insert(0, _wav_header(parts[-1], rate, name))
    data = Pipe(b"".join(parts), pipe)
    if is_live and not _NEEDS_SEEKING.match(parts[0]):
        yield AudioSource.of_reader(lambda: AudioFile(data, track), name, on_fault, bool(track))
        return
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(data, copy)
        copy.flush()
        yield AudioSource.of_file(Path(copy.name), track, on_fault, name)


def _holds_frames(head: bytes) -> bool:
    """Return whether frames of a format without a header, such as MP3, AAC or MPEG-TS, can be decoded from `head`."""
    try:
        with open_container(io.BytesIO(head)) as container:
            if container.format.name == "mpegts":  # its first packets may hold only video
                return True
            # Quiet raw samples such as -1 look like the sync word of MPEG layer 1.
            tracks = [track for track in container.streams.audio if "mp1" not in track.codec_context.name]
            frames = zip(range(_LEAST_FRAMES), container.decode(tracks[0])) if tracks else ()
            return len(list(frames)) == _LEAST_FRAMES
    except av.FFmpegError:
        return False


def _wav_header(head: bytes, rate: int, name: str) -> bytes:
    """Return the header that makes a WAV file of raw samples, guessing their type from `head`."""
    floats = np.frombuffer(head, "<f4", len(head) // 4)
    floats = np.abs(floats[floats.view("<i4") != 0])
    # Two 16-bit samples make a float of this size only if the second is between 0.3 and 0.7 of full scale.
    are_floats = len(floats) and np.isfinite(floats).all() and floats.max() < 16 and np.median(floats) > 1e-10
    if not are_floats and _is_loud_noise(np.frombuffer(head, "<i2", len(head) // 2) / 2**15):
        _log.warning(
            f"{name} has no known format, and as 16-bit samples it is loud noise. "
            "Convert it, as with: ffmpeg -f FORMAT -i SOURCE -f wav -"
        )
    kind, size = (_WAV_FLOATS, 4) if are_floats else (_WAV_INTEGERS, 2)
    format_chunk = struct.pack("<4sIHHIIHH", b"fmt ", 16, kind, 1, rate, rate * size, size, 8 * size)
    unknown = struct.pack("<I", _UNKNOWN_SIZE)
    return b"RIFF" + unknown + b"WAVE" + format_chunk + b"data" + unknown


def _is_loud_noise(samples: np.ndarray) -> bool:
    """Return whether samples are loud and uncorrelated, as bytes of another format are when read as samples."""
    energy = samples @ samples
    return bool(energy > 0.1 * len(samples) and abs(samples[1:] @ samples[:-1]) < 0.3 * energy)


@contextmanager
def ended_by_signal(pipe: io.BufferedReader) -> Iterator[None]:
    """Make Ctrl-C or SIGTERM end the pipe, so that the block finishes with what it has read.

    The signal has its usual effect after the block. A second signal has it at once.
    """
    received: list[int] = []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def end_pipe(number: int, _: object) -> None:
        received.append(number)
        restore()
        # Python repeats the interrupted read, which then finds the end of the file.
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), pipe.fileno())

    handlers = {number: signal.signal(number, end_pipe) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
