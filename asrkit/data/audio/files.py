"""The one audio reader: a file of any usual kind, decoded by PyAV from its start to its true end."""

from __future__ import annotations

import io
import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import av
import numpy as np
import soxr

from asrkit.data.audio import containers
from asrkit.data.audio.containers import ByteRange

AUDIO_ENDINGS = (
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".sph"),
    *(".m4a", ".mp4", ".webm", ".aac", ".wma", ".mkv", ".caf", ".w64"),
    *(".m4b", ".mka", ".mov", ".3gp", ".amr", ".aifc", ".mp2", ".ac3", ".wv", ".avi", ".wmv", ".flv"),
)
"""Files with these endings are expected to hold audio. The reader itself goes by a file's content."""
LOWEST_RATE = 1000
HIGHEST_RATE = 768_000

_BLOCK_SAMPLES = 2**16


class UnreadableAudio(Exception):
    """A fault of the file, never of the machine. The message is a sentence that lacks the file as its subject."""


class BrokenAudio(UnreadableAudio):
    """The file is audio, but a part of it is missing or damaged."""


class AudioFile:
    """A file or its bytes, open for one pass. Use it in a `with` block.

    Opening and reading raise `UnreadableAudio` for a fault of the file, and `OSError` for one of the machine.
    """

    def __init__(self, source: Path | bytes) -> None:
        self.doubt = ""
        """Once all is read: why a part may be missing, if the file neither shows that it is nor that it is not."""
        self.tracks = 0
        """The number of audio tracks. The first is read."""
        self._seconds = 0.0
        with ExitStack() as stack:
            stream = stack.enter_context(
                source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
            )
            frames = self._frames(ByteRange(stream))
            stack.callback(frames.close)
            # Headers misstate the rate and the channels of some codecs, so both are taken from a frame.
            first = next(frames, None)
            self._resources = stack.pop_all()
        self.rate: int = first.sample_rate if first else 16000
        self.channels: int = first.layout.nb_channels if first else 1
        self._remaining = itertools.chain([first] if first else [], frames)

    def __enter__(self) -> AudioFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield float32 [samples, channels] with a full scale of 1, a few seconds at a time.

        Where files were joined, the later ones are brought to the rate and the channels of the first.
        """
        for (rate, channels, _), frames in itertools.groupby(self._remaining, _layout_of):
            blocks = _gathered(frames)
            if channels != self.channels:
                blocks = (np.repeat(block.mean(1, keepdims=True), self.channels, 1) for block in blocks)
            if rate != self.rate:
                blocks = _resampled(blocks, rate, self.rate, self.channels)
            yield from blocks

    def _frames(self, data: ByteRange) -> Generator[Any, None, None]:
        """Yield the decoded frames of a file, and of the files that were joined to its end."""
        part: ByteRange | None = data
        while part is not None:
            with self._open(part) as container:
                extent = containers.Extent(container, part)
                yield from self._decoded(container, extent)
                part = extent.joined_file()

    def _open(self, data: ByteRange) -> Any:
        try:
            container = containers.open_container(data)
        except av.FFmpegError:
            if self._seconds:
                raise self._breaks_off() from None
            if containers.is_mp4(data):
                raise BrokenAudio("breaks off before its index, or is damaged. Copy it again.") from None
            raise UnreadableAudio("is not audio that can be read. Convert it to WAV or FLAC.") from None
        tracks = container.streams.audio
        if not tracks or tracks[0].codec_context is None:
            container.close()
            raise UnreadableAudio("has no audio track that can be read.")
        self.tracks = max(self.tracks, len(tracks))
        return container

    def _decoded(self, container: Any, extent: containers.Extent) -> Iterator[Any]:
        """Yield the frames of the first audio track, and then check that they were all of it."""
        decoder = container.streams.audio[0].codec_context
        if decoder.name == "flac":
            decoder.options = {"err_detect": "crccheck+explode"}
        seconds_before = self._seconds
        failed = False
        try:
            for packet in extent.packets():
                try:
                    frames = decoder.decode(packet)
                except av.FFmpegError:
                    # What cannot be decoded may be a tag. Only more audio after it shows that it was damage.
                    failed = failed or not containers.is_tag(bytes(packet))
                    continue
                if failed and frames and packet is not None:
                    raise self._damaged()
                for frame in frames:
                    self._seconds += frame.samples / frame.sample_rate
                    yield frame
        except av.FFmpegError:
            raise self._damaged() from None
        if failed and not self._seconds:
            raise UnreadableAudio("holds no audio that can be decoded. Convert it to WAV or FLAC.")
        seconds = self._seconds - seconds_before
        if extent.is_cut_short(seconds, failed):
            raise self._breaks_off()
        self.doubt = self.doubt or extent.doubt(seconds)

    def _breaks_off(self) -> BrokenAudio:
        return BrokenAudio(f"breaks off after {self._seconds:.2f} s. Copy it again.")

    def _damaged(self) -> BrokenAudio:
        return BrokenAudio(f"is damaged after {self._seconds:.2f} s. Copy it again.")


def holds_audio(path: Path) -> bool:
    """Return whether a file of any name begins as audio does."""
    try:
        with AudioFile(path) as file:
            return next(file.blocks(), None) is not None
    except UnreadableAudio as fault:
        return isinstance(fault, BrokenAudio)


def _layout_of(frame: Any) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name


def _gathered(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    """Yield frames of one layout as blocks. A codec's frames are too short to convert one by one."""
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        queue.write(frame)
        if queue.samples >= _BLOCK_SAMPLES:
            yield _to_floats(queue.read())
    if queue.samples:
        yield _to_floats(queue.read())


def _to_floats(frame: Any) -> np.ndarray:
    """Return float32 [samples, channels]."""
    stored = frame.to_ndarray()
    stored = stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)
    samples = stored.astype(np.float32, order="C")
    if stored.dtype.kind == "u":
        samples -= 128
    if stored.dtype.kind != "f":
        samples /= 2.0 ** (8 * stored.itemsize - 1)
    return samples


def _resampled(blocks: Iterable[np.ndarray], rate: int, wanted: int, channels: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(rate, wanted, channels)
    for block in blocks:
        yield resampler.resample_chunk(block)
    yield resampler.resample_chunk(np.empty((0, channels), np.float32), last=True)
