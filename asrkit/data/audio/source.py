"""A recording with all of its channels, from a file or an array, which can be read more than once."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.data.audio.files import HIGHEST_RATE, LOWEST_RATE, AudioFile, UnreadableAudio

_BLOCK_SAMPLES = 2**16
_MOST_CHANNELS = 32
_HEADROOM = 16.0
"""Floats may exceed the full scale of 1 by this factor, after mixing. Larger ones are on a scale of integers."""
_log = logging.getLogger(__name__)


def check_rate(rate: int, name: str) -> None:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise AsrkitError(f"{name}: {rate} Hz is no sampling rate for speech. Resample it.")


def _full_scale(array: np.ndarray) -> float:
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
        yield _finite(array[start : start + _BLOCK_SAMPLES].astype(np.float32))


def _finite(block: np.ndarray) -> np.ndarray:
    return np.nan_to_num(block, posinf=0, neginf=0)


class AudioSource:
    """Each call of `blocks` yields float32 [samples, channels] from the start, with 0 for what is not a number."""

    def __init__(
        self, blocks: Callable[[], Iterator[np.ndarray]], rate: int, channels: int, name: str
    ) -> None:
        check_rate(rate, name)
        self.blocks = blocks
        self.rate = rate
        self.channels = channels
        self.name = name
        """What messages call the recording."""

    @classmethod
    def of_samples(
        cls, samples: Any, rate: int, name: str = "the audio", channels_last: bool = False
    ) -> AudioSource:
        """Return the audio in an array, a tensor or a list.

        It is [samples], or has two dimensions of which the shorter is the channels, or with `channels_last`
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
        scale = _full_scale(array)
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
        With `on_fault`, that gets the error instead, once.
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
                    yield from map(_finite, file.blocks())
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
