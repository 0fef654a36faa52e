"""Audio from a pipe, which is handed on as it arrives."""

from __future__ import annotations

import io
import logging
import wave
from collections.abc import Iterator

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.data.audio.stream import AudioStream

_NAME = "standard input"
_CONTAINERS = (b"fLaC", b"OggS", b"ID3", b"\x1aE\xdf\xa3", b"FORM", b"NIST", b"RF64", b".snd", b"caff")
_ADVICE = "Give 16-bit samples, bare or as WAV, as from: ffmpeg -i SOURCE -f s16le -ac 1 -ar 16000 -"
_log = logging.getLogger(__name__)


def _blocks(pipe: io.BufferedReader, channels: int) -> Iterator[np.ndarray]:
    """Yield [samples, channels] until the pipe closes, whatever length a WAV header has guessed."""
    held = b""
    while arrived := pipe.read1(2**16):
        held += arrived
        whole = len(held) - len(held) % (2 * channels)
        yield np.frombuffer(held[:whole], "<i2").reshape(-1, channels) / np.float32(2**15)
        held = held[whole:]
    if held:
        _log.warning(f"{_NAME} ends within a sample. {_ADVICE}")


def open_pipe(pipe: io.BufferedReader, rate: int) -> AudioStream:
    """Return WAV, or bare 16-bit little-endian samples of one channel at `rate`."""
    if pipe.isatty():
        raise AsrkitError(f"{_NAME} is a terminal. Pipe audio into the command, or name a file.")
    start = pipe.peek(12)
    if start.startswith(_CONTAINERS) or start[4:8] == b"ftyp":
        raise AsrkitError(f"{_NAME} is in a format that is read only from files. {_ADVICE}")
    channels = 1
    if start.startswith(b"RIFF"):
        try:
            with wave.open(pipe) as header:
                channels, sample_bytes, rate, *_ = header.getparams()
        except (wave.Error, EOFError) as error:
            raise AsrkitError(f"{_NAME}: its WAV header cannot be read ({error}). {_ADVICE}") from None
        if sample_bytes != 2:
            raise AsrkitError(f"{_NAME} has samples of {8 * sample_bytes} bits. {_ADVICE}")
    return AudioStream.of_blocks(_blocks(pipe, channels), rate, _NAME)
