"""The audio that is transcribed, from a file or an array.

`AudioSource` has all the channels, and can be read more than once. `AudioStream` mixes them down to one, and reads a
recording of any length piece by piece.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.data.audio.files import HIGHEST_RATE, LOWEST_RATE, AudioFile, UnreadableAudio

_BLOCK_SAMPLES = 2**16
_MOST_CHANNELS = 32
_HEADROOM = 16.0
"""Floats may exceed the full scale of 1 by this factor, after mixing. Larger values are taken for integer samples."""
_OPPOSED = -0.5
"""Channels whose correlation is below this would largely cancel when they are mixed."""
_log = logging.getLogger(__name__)


def check_rate(rate: int, name: str) -> None:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise AsrkitError(f"{name}: {rate} Hz is not a sampling rate for speech. Resample it.")


def _guess_full_scale(array: np.ndarray) -> float:
    """Return the value that stands for full scale. A list, a wide integer or a float may hold 16-bit samples."""
    if array.dtype.kind == "i" and array.itemsize <= 2:
        return 2.0 ** (8 * array.itemsize - 1)
    peak = 0.0
    is_whole = True
    for block in _finite_blocks(array):
        peak = max(peak, float(np.abs(block).max()))
        is_whole = is_whole and np.array_equal(block, np.rint(block))
    if peak <= _HEADROOM and not is_whole:
        return 1.0
    return 2.0**15 if peak <= _HEADROOM * 2**15 else 2.0**31


def _finite_blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(array), _BLOCK_SAMPLES):
        yield _zero_non_finite(array[start : start + _BLOCK_SAMPLES].astype(np.float32))


def _zero_non_finite(block: np.ndarray) -> np.ndarray:
    return np.nan_to_num(block, posinf=0, neginf=0)


class AudioSource:
    """Each call of `blocks` yields float32 [samples, channels] from the start, with 0 in place of NaN and infinity."""

    def __init__(
        self, blocks: Callable[[], Iterator[np.ndarray]], rate: int, channels: int, name: str
    ) -> None:
        check_rate(rate, name)
        self.blocks = blocks
        self.rate = rate
        self.channels = channels
        self.name = name
        """The name of the recording in messages."""

    @classmethod
    def of_samples(
        cls, samples: Any, rate: int, name: str = "the audio", channels_last: bool = False
    ) -> AudioSource:
        """Return the audio in an array, a tensor or a list.

        It is [samples], or has two dimensions. The channels are then the shorter dimension, or with `channels_last`
        the second. Samples of 8, 16 or 32 bits are scaled to ±1.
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
        scale = _guess_full_scale(array)
        return cls(
            lambda: (block / scale for block in _finite_blocks(array)), int(rate), array.shape[1], name
        )

    @classmethod
    def of_file(
        cls,
        path: Path,
        track: int | None = None,
        on_fault: Callable[[AsrkitError], None] | None = None,
        name: str | None = None,
    ) -> AudioSource:
        """Return a file's audio. `track` counts from 1, and the other arguments are those of `of_reader`."""
        name = name or str(path)
        if not path.is_file():
            raise AsrkitError(f"{name}: there is no such file.")
        if not path.stat().st_size:
            _log.warning(f"{name}: the file is empty")
            return cls.of_samples([], 16000, name)
        return cls.of_reader(lambda: AudioFile(path, track), name, on_fault, is_track_chosen=bool(track))

    @classmethod
    def of_reader(
        cls,
        open_file: Callable[[], AudioFile],
        name: str,
        on_fault: Callable[[AsrkitError], None] | None,
        is_track_chosen: bool,
    ) -> AudioSource:
        """Return the audio of `open_file`, which is called once for each pass.

        If the file is damaged or breaks off, a pass yields all that can be decoded and then raises `AsrkitError`.
        If `on_fault` is given, it is called with the error instead, in the first pass only.
        """
        try:
            first = open_file()
        except UnreadableAudio as fault:
            raise AsrkitError(f"{name}: the file {fault}") from None
        if first.tracks > 1 and not is_track_chosen:
            _log.warning(
                f"{name}: audio track {first.track} of {first.tracks} is read. "
                "For transcribe and align, --audio-track chooses another."
            )
        unread = [first]

        def blocks() -> Iterator[np.ndarray]:
            with unread.pop() if unread else open_file() as file:
                try:
                    yield from map(_zero_non_finite, file.blocks())
                except UnreadableAudio as fault:
                    error = AsrkitError(f"{name}: the file {fault}")
                    if on_fault is None:
                        raise error from None
                    if file is first:
                        on_fault(error)
                    return
            if file is first:
                _warn_of_missing_parts(file, name)

        return cls(blocks, first.rate, first.channels, name)


def _warn_of_missing_parts(file: AudioFile, name: str) -> None:
    if file.gaps:
        spans = some(f"from {start:.1f} to {end:.1f} s" for start, end in file.gaps)
        _log.warning(f"{name} has no audio {spans}, which is taken for silence")
    elif file.doubt:
        _log.warning(f"{name}: a part of it may be missing: {file.doubt}")


def _mix_channels(blocks: Iterable[np.ndarray], name: str) -> Iterator[np.ndarray]:
    """Yield the mean of each [samples, channels] block.

    A channel whose polarity is opposite to the loudest channel's, as from a miswired cable, is inverted first.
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
        self._blocks = _mix_channels(source.blocks(), source.name)
        self._buffer = np.empty(0, np.float32)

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
        for block in itertools.chain([self._buffer], self._blocks):
            self._buffer = block[:0]
            self.position += len(block)
            yield block

    @property
    def time(self) -> float:
        """The seconds dropped so far."""
        return self.position / self.rate

    def peek(self, seconds: float) -> np.ndarray:
        """Return the next `seconds` of samples, fewer only at the end, without advancing."""
        wanted = round(seconds * self.rate)
        parts = [self._buffer]
        count = len(self._buffer)
        while count < wanted:
            block = next(self._blocks, None)
            if block is None:
                break
            parts.append(block)
            count += len(block)
        if len(parts) > 1:
            self._buffer = np.concatenate(parts)
        return self._buffer[:wanted]

    def drop(self, samples: int) -> None:
        """Advance by that many samples, which `peek` must have returned."""
        self._buffer = self._buffer[samples:]
        self.position += samples
