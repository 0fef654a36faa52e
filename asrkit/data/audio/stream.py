"""Reading a recording of any length a stretch at a time, as one channel."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.data.audio.files import AUDIO_ENDINGS
from asrkit.data.audio.source import AudioSource

__all__ = ["AUDIO_ENDINGS", "AudioStream"]

_OPPOSED = -0.5
"""Channels whose correlation is below this would cancel much of each other."""
_log = logging.getLogger(__name__)


def _mixed(blocks: Iterable[np.ndarray], name: str) -> Iterator[np.ndarray]:
    """Yield the mean of each [samples, channels] block.

    A channel that is the loudest one upside down, as a miswired cable gives it, is turned over first.
    """
    warned = False
    for block in blocks:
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


class AudioStream:
    """One channel of float32 samples. Look ahead with `peek`, and move on with `drop`."""

    def __init__(self, source: AudioSource) -> None:
        self.rate = source.rate
        self.name = source.name
        self.position = 0
        """The samples dropped so far."""
        self._blocks = _mixed(source.blocks(), source.name)
        self._held = np.empty(0, np.float32)

    @classmethod
    def open(cls, path: Path) -> AudioStream:
        """Return a file's audio. If the file breaks off, `peek` raises `AsrkitError` when it gets there."""
        return cls(AudioSource.of_file(path))

    @classmethod
    def of_samples(
        cls, samples: Any, rate: int, name: str = "the audio", channels_last: bool = False
    ) -> AudioStream:
        return cls(AudioSource.of_samples(samples, rate, name, channels_last))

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
