"""Reading a recording of any length a stretch at a time, as one channel."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.data.audio.files import AUDIO_ENDINGS, HIGHEST_RATE, LOWEST_RATE, AudioFile, UnreadableAudio

__all__ = ["AUDIO_ENDINGS", "AudioStream"]

_BLOCK_SAMPLES = 2**16
_MOST_CHANNELS = 32
_OPPOSED = -0.5
"""Channels whose correlation is below this would cancel much of each other."""
_log = logging.getLogger(__name__)


def _mixed(blocks: Iterable[np.ndarray], name: str) -> Iterator[np.ndarray]:
    """Yield the mean of each [samples, channels] block, with samples that are not numbers as 0.

    A channel that is the loudest one upside down, as a miswired cable gives it, is turned over first.
    """
    warned = False
    for block in blocks:
        block = np.nan_to_num(block, posinf=0, neginf=0)
        if block.shape[1] == 1 or not len(block):
            yield block[:, 0]
            continue
        centred = block - block.mean(0, dtype=np.float64)
        energies = np.square(centred).sum(0)
        loudest = int(np.argmax(energies))
        opposed = centred.T @ centred[:, loudest] < _OPPOSED * np.sqrt(energies * energies[loudest])
        # A nearly silent channel cancels nothing, whatever it picks up from the others.
        opposed &= energies > 0.01 * energies[loudest]
        if opposed.any() and not warned:
            _log.warning(f"{name}: its channels cancel each other, so one is inverted before they are mixed")
            warned = True
        # The first channel keeps its sign, whichever is the loudest in this block.
        yield np.where(opposed != opposed[0], -block, block).mean(1)


def _read(file: AudioFile, path: Path) -> Iterator[np.ndarray]:
    """Yield a file's blocks, and close it."""
    with file:
        try:
            yield from file.blocks()
        except UnreadableAudio as fault:
            raise AsrkitError(f"{path}: the file {fault}") from None
    if file.doubt:
        _log.warning(f"{path}: a part of it may be missing: {file.doubt}")


class AudioStream:
    """One channel of float32 samples. Look ahead with `peek`, and move on with `drop`."""

    def __init__(self, blocks: Iterator[np.ndarray], rate: int, name: str) -> None:
        if not LOWEST_RATE <= rate <= HIGHEST_RATE:
            raise AsrkitError(f"{name}: {rate} Hz is no sampling rate for speech. Resample it.")
        self.rate = rate
        self.name = name
        """What messages call the recording."""
        self.position = 0
        """The samples dropped so far."""
        self._blocks = blocks
        self._held = np.empty(0, np.float32)

    @classmethod
    def open(cls, path: Path) -> AudioStream:
        """Return a file's audio. If the file breaks off, `peek` raises `AsrkitError` when it gets there."""
        name = str(path)
        if not path.is_file():
            raise AsrkitError(f"{path}: there is no such file.")
        if not path.stat().st_size:
            _log.warning(f"{path}: the file is empty")
            return cls(iter(()), 16000, name)
        try:
            file = AudioFile(path)
        except UnreadableAudio as fault:
            raise AsrkitError(f"{path}: the file {fault}") from None
        if file.tracks > 1:
            _log.warning(f"{path}: only the first of its {file.tracks} audio tracks is read")
        return cls(_mixed(_read(file, path), name), file.rate, name)

    @classmethod
    def of_samples(
        cls, samples: Any, rate: int, name: str = "the audio", channels_last: bool = False
    ) -> AudioStream:
        """Return the audio in an array or a tensor.

        It is [samples], or has two dimensions of which the shorter is the channels, or with `channels_last`
        the second. Integers are scaled to ±1.
        """
        array = np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)
        if array.ndim not in (1, 2) or array.dtype.kind not in "fi":
            raise ValueError("audio must be a path, or signed samples in one or two dimensions")
        if array.ndim == 1 or not array.size:
            array = array.reshape(-1, 1)
        elif channels_last and array.shape[1] > _MOST_CHANNELS:
            raise ValueError(f"samples must be [samples] or [samples, channels], not {list(array.shape)}")
        elif not channels_last and array.shape[0] <= array.shape[1]:
            array = array.T
        scale = 2.0 ** (1 - 8 * array.itemsize) if array.dtype.kind == "i" else 1.0
        starts = range(0, len(array), _BLOCK_SAMPLES)
        blocks = (array[start : start + _BLOCK_SAMPLES].astype(np.float32) * scale for start in starts)
        return cls.of_blocks(blocks, int(rate), name)

    @classmethod
    def of_blocks(cls, blocks: Iterable[np.ndarray], rate: int, name: str) -> AudioStream:
        """Return the audio in float32 blocks of [samples, channels]."""
        return cls(_mixed(blocks, name), rate, name)

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the rest of the samples as they arrive, and drop them."""
        for block in itertools.chain([self._held], self._blocks):
            self._held = block[:0]
            self.position += len(block)
            yield block

    @property
    def time(self) -> float:
        """The seconds dropped so far."""
        return self.position / self.rate

    def peek(self, seconds: float) -> np.ndarray:
        """Return the next samples, fewer only at the end, and keep them."""
        wanted = round(seconds * self.rate)
        parts = [self._held]
        count = len(self._held)
        while count < wanted:
            block = next(self._blocks, None)
            if block is None:
                break
            parts.append(block)
            count += len(block)
        if len(parts) > 1:
            self._held = np.concatenate(parts)
        return self._held[:wanted]

    def drop(self, samples: int) -> None:
        """Move on by some of the samples that have been peeked at."""
        self._held = self._held[samples:]
        self.position += samples
