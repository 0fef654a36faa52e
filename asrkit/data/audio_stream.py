"""Reading a recording of any length a stretch at a time, as one channel."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from asrkit.core.errors import AsrkitError
from asrkit.data.audio_files import open_sequential

AUDIO_ENDINGS = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".sph")
_BLOCK = 2**16
LOWEST_RATE, HIGHEST_RATE = 1000, 768_000
_log = logging.getLogger(__name__)


def _blocks(source: soundfile.SoundFile, path: Path) -> Iterator[np.ndarray]:
    done = 0
    with source:
        try:
            # Not by the header's length, which MP3s only estimate.
            while len(block := source.read(_BLOCK, "float32", always_2d=True)):
                done += len(block)
                yield block.mean(1)
        except soundfile.SoundFileError:
            raise AsrkitError(
                f"{path}: the audio is truncated or damaged after {done / source.samplerate:.0f} s. Copy it again."
            ) from None


class AudioStream:
    def __init__(self, blocks: Iterator[np.ndarray], rate: int, name: str) -> None:
        if not LOWEST_RATE <= rate <= HIGHEST_RATE:
            raise AsrkitError(f"{name}: {rate} Hz is no sampling rate for speech. Resample it.")
        self._blocks, self._held = blocks, np.empty(0, np.float32)
        self.rate, self.name = rate, name
        self.position = 0
        """The samples dropped so far."""

    @classmethod
    def open(cls, path: Path) -> AudioStream:
        if not path.is_file():
            raise AsrkitError(f"{path}: there is no such file.")
        if not path.stat().st_size:
            _log.warning(f"{path}: the file is empty")
            return cls(iter(()), 16000, str(path))
        try:
            source = open_sequential(path)
        except soundfile.SoundFileError:
            raise AsrkitError(
                f"{path}: this is not audio that can be read. Convert it to WAV, FLAC, Ogg, Opus or MP3."
            ) from None
        return cls(_blocks(source, path), source.samplerate, str(path))

    @classmethod
    def of_samples(cls, samples: Any, rate: int, name: str = "the audio") -> AudioStream:
        """Take [samples], or two dimensions of which the shorter is the channels. Integers are scaled to ±1."""
        array = np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)
        if array.ndim not in (1, 2) or array.dtype.kind not in "fi":
            raise ValueError("audio must be a path, or signed samples in one or two dimensions")
        mono = array.mean(int(np.argmin(array.shape))) if array.ndim == 2 and array.size else array.ravel()
        scale = 2.0 ** (1 - 8 * array.itemsize) if array.dtype.kind == "i" else 1.0
        blocks = (mono[at : at + _BLOCK].astype(np.float32) * scale for at in range(0, len(mono), _BLOCK))
        return cls(blocks, int(rate), name)

    def peek(self, seconds: float) -> np.ndarray:
        """Return the next samples, fewer only at the end, and keep them."""
        wanted, parts = round(seconds * self.rate), [self._held]
        while sum(map(len, parts)) < wanted and (block := next(self._blocks, None)) is not None:
            parts.append(np.nan_to_num(block, posinf=0, neginf=0))
        self._held = np.concatenate(parts) if len(parts) > 1 else self._held
        return self._held[:wanted]

    def drop(self, samples: int) -> None:
        """Move on by some of the samples that have been peeked at."""
        self._held, self.position = self._held[samples:], self.position + samples

    @property
    def time(self) -> float:
        return self.position / self.rate
