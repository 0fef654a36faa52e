"""The one audio reader: PyAV decodes a file or a pipe of any usual kind, as a player would play it.

That is the default track, on the container's clock and to its true end. Where the track begins after the picture, or
packets were lost, there is silence.
"""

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
from asrkit.data.audio.containers import ByteRange, Pipe

AUDIO_ENDINGS = (
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".sph"),
    *(".m4a", ".mp4", ".webm", ".aac", ".wma", ".mkv", ".caf", ".w64"),
    *(".m4b", ".mka", ".mov", ".3gp", ".amr", ".aifc", ".mp2", ".ac3", ".wv", ".avi", ".wmv", ".flv"),
)
"""Files with these endings are expected to hold audio. The reader itself goes by a file's content."""
LOWEST_RATE = 1000
HIGHEST_RATE = 768_000

_BLOCK_SAMPLES = 2**16
_NO_AUDIO = "is not audio that can be read. Convert it to WAV or FLAC."
_SHORTEST_GAP = 0.1
"""Seconds. Timestamps are rounded, and codecs have delays, by less than this."""
_CLOCK_JUMPS = (-1.0, 3600.0)
"""Seconds. A timestamp that jumps further back or ahead begins a new clock, as where broadcasts were joined."""


class UnreadableAudio(Exception):
    """A fault of the file, never of the machine. The message is a sentence that lacks the file as its subject."""


class BrokenAudio(UnreadableAudio):
    """The file is audio, but a part of it is missing or damaged."""


class AudioFile:
    """A file, its bytes or a pipe, open for one pass. Use it in a `with` block.

    `track` counts the audio tracks from 1. Opening and reading raise `UnreadableAudio` for a fault of the file, and
    `OSError` for one of the machine. `BrokenAudio` is raised after all that can be decoded has been yielded.
    """

    def __init__(self, source: Path | bytes | Pipe, track: int | None = None) -> None:
        self.rate = 16000
        self.channels = 1
        self.tracks = 0
        """The number of audio tracks."""
        self.track = track or 0
        """The one that is read."""
        self.doubt = ""
        """Once all is read: why a part may be missing, if the file neither shows that it is nor that it is not."""
        self.gaps: list[tuple[float, float]] = []
        """Once all is read: the start and the end of each stretch within the track that has no packets."""
        self._seconds = 0.0
        self._fault: BrokenAudio | None = None
        self._block_samples = _BLOCK_SAMPLES
        with ExitStack() as stack:
            if isinstance(source, Pipe):
                self._block_samples = 1
                frames = self._frames_of_pipe(source)
            else:
                stream = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
                frames = self._frames_of_file(ByteRange(stack.enter_context(stream)))
            stack.callback(frames.close)
            first = list(itertools.islice(frames, 1))  # sets the rate and the channels
            self._resources = stack.pop_all()
        self._remaining = itertools.chain(first, frames)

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
            blocks = _gathered(frames, self._block_samples)
            if channels != self.channels:
                blocks = (np.repeat(block.mean(1, keepdims=True), self.channels, 1) for block in blocks)
            if rate != self.rate:
                blocks = _resampled(blocks, rate, self.rate, self.channels)
            yield from blocks
        if self._fault:
            raise self._fault

    def _frames_of_pipe(self, pipe: Pipe) -> Generator[Any, None, None]:
        try:
            container, packets = containers.open_live(pipe)
        except av.FFmpegError:
            raise UnreadableAudio(_NO_AUDIO) from None
        with container:
            track = self._choose_track(container)
            own = (packet for packet in packets if packet.stream.index == track.index)
            yield from self._decode(container, track, own)

    def _frames_of_file(self, data: ByteRange) -> Generator[Any, None, None]:
        """Yield the frames of a file and of the files that were joined to its end, and check that they are all."""
        part: ByteRange | None = data
        while part is not None:
            try:
                container = containers.open_container(part)
            except av.FFmpegError:
                if self._seconds:
                    self._note_fault("breaks off")
                    return
                if containers.is_mp4(part):
                    raise BrokenAudio("breaks off before its index, or is damaged. Copy it again.") from None
                raise UnreadableAudio(_NO_AUDIO) from None
            with container:
                track = self._choose_track(container)
                extent = containers.Extent(container, track, part)
                seconds, failed_at_end = yield from self._decode(container, track, extent.packets())
                if extent.is_cut_short(seconds, failed_at_end):
                    self._note_fault("breaks off")
                self.doubt = self.doubt or extent.doubt(seconds)
                part = extent.joined_file()

    def _choose_track(self, container: Any) -> Any:
        """Return the track that was asked for, or else the default one, or else the first that is no commentary."""
        tracks = list(container.streams.audio)
        if tracks and not self.track:
            self.track = 1 + tracks.index(max(tracks, key=_preference))
        if tracks and not 1 <= self.track <= len(tracks):
            raise UnreadableAudio(f"has no audio track {self.track}. Choose one from 1 to {len(tracks)}.")
        if not tracks or tracks[self.track - 1].codec_context is None:
            raise UnreadableAudio("has no audio track that can be read.")
        self.tracks = max(self.tracks, len(tracks))
        return tracks[self.track - 1]

    def _decode(
        self, container: Any, track: Any, packets: Iterable[Any]
    ) -> Generator[Any, None, tuple[float, bool]]:
        """Yield a track's frames, with silence where its timestamps leave room.

        Return the seconds that were decoded, and whether the last packets could not be.
        """
        decoder = track.codec_context
        if decoder.name == "flac":
            decoder.options = {"err_detect": "crccheck+explode"}
        origin = (container.start_time or 0) / av.time_base - self._seconds
        seconds = 0.0
        failed = False
        try:
            for packet in packets:
                try:
                    frames = decoder.decode(packet)
                except av.FFmpegError:
                    # What cannot be decoded may be a tag. Only more audio after it shows that it was damage.
                    failed = failed or not containers.is_tag(bytes(packet))
                    continue
                if failed and frames and packet is not None:
                    self._note_fault("is damaged")
                    failed = False
                for frame in frames:
                    if not self._seconds:  # headers misstate both for some codecs
                        self.rate, self.channels, _ = _layout_of(frame)
                    if frame.pts is not None:
                        gap = float(frame.pts * track.time_base) - origin - self._seconds
                        if not _CLOCK_JUMPS[0] < gap < _CLOCK_JUMPS[1]:
                            origin += gap
                        elif gap > _SHORTEST_GAP:
                            yield from self._silence(gap)
                    seconds += frame.samples / frame.sample_rate
                    self._seconds += frame.samples / frame.sample_rate
                    yield frame
        except av.FFmpegError:
            self._note_fault("is damaged")
        if failed and not self._seconds:
            raise UnreadableAudio("holds no audio that can be decoded. Convert it to WAV or FLAC.")
        return seconds, failed

    def _silence(self, seconds: float) -> Iterator[Any]:
        if self._seconds:
            self.gaps.append((self._seconds, self._seconds + seconds))
        self._seconds += seconds
        for left in range(round(seconds * self.rate), 0, -_BLOCK_SAMPLES):
            zeros = np.zeros((1, min(left, _BLOCK_SAMPLES)), np.float32)
            frame = av.AudioFrame.from_ndarray(zeros, "fltp", "mono")
            frame.sample_rate = self.rate
            yield frame

    def _note_fault(self, what: str) -> None:
        self._fault = self._fault or BrokenAudio(f"{what} after {self._seconds:.2f} s. Copy it again.")


def _preference(track: Any) -> tuple[bool, bool, bool]:
    marks = av.stream.Disposition
    is_aside = track.disposition & (marks.comment | marks.visual_impaired)
    return track.codec_context is not None, bool(track.disposition & marks.default), not is_aside


def holds_audio(path: Path) -> bool:
    """Return whether a file of any name begins as audio does."""
    try:
        with AudioFile(path) as file:
            return next(file.blocks(), None) is not None
    except UnreadableAudio as fault:
        return isinstance(fault, BrokenAudio)


def _layout_of(frame: Any) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name


def _gathered(frames: Iterable[Any], block_samples: int) -> Iterator[np.ndarray]:
    """Yield frames of one layout as blocks. A codec's frames are too short to convert one by one."""
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        queue.write(frame)
        if queue.samples >= block_samples:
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
