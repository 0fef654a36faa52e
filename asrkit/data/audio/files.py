"""The audio reader. Checking, feature extraction, training and `transcribe` all decode through it, with PyAV.

It reads a file as a player would: the default track, on the container's clock, and to its true end. Where the audio
begins after the video, or packets were lost, it yields silence.
"""

from __future__ import annotations

import io
import itertools
import statistics
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import soxr

from asrkit.data.audio.containers import ByteRange, PacketReader, Pipe, is_tag, open_container, open_live
from asrkit.data.audio.resampling import resample

AUDIO_ENDINGS = (
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".sph"),
    *(".m4a", ".mp4", ".webm", ".aac", ".wma", ".mkv", ".caf", ".w64"),
    *(".m4b", ".mka", ".mov", ".3gp", ".amr", ".aifc", ".mp2", ".ac3", ".wv", ".avi", ".wmv", ".flv"),
)
"""Files with these endings are expected to hold audio. The reader itself goes by a file's content."""
LOWEST_RATE = 1000
HIGHEST_RATE = 768_000

_BLOCK_SAMPLES = 2**16
_NOT_AUDIO = "is not audio that can be read. Convert it to WAV or FLAC."
_VOTING_FRAMES = 7
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)

# In seconds:
_SHORTEST_GAP = 0.1
"""A timestamp that is ahead by less than this is put down to rounding or codec delay, and no silence is inserted."""
_CLOCK_JUMPS = (-1.0, 3600.0)
"""A timestamp that jumps further back or ahead starts a new clock, as where broadcasts were concatenated."""
_SEEK_TOLERANCE = 0.02
"""Seeking is trusted if every timestamp is this close to the number of samples before it."""
_PRE_ROLL = 0.5
"""After a seek, a lossy decoder needs this long to settle."""


class UnreadableAudio(Exception):
    """A fault of the file, never of the machine. The message completes a sentence that begins "The file"."""


class BrokenAudio(UnreadableAudio):
    """The file is audio, but a part of it is missing or damaged."""


class AudioFile:
    """A file, its bytes or a pipe, open for one pass. Use it in a `with` block.

    `track` counts the audio tracks from 1. With `seek`, in seconds, the pass begins at a packet near that time.
    Opening and reading raise `UnreadableAudio` for a fault of the file, and `OSError` for one of the machine.
    `BrokenAudio` is raised after everything that can be decoded has been yielded.
    """

    def __init__(self, source: Path | bytes | Pipe, track: int | None = None, seek: float = 0.0) -> None:
        self.rate = 16000
        self.channels = 1
        self.tracks = 0
        """The number of audio tracks."""
        self.track = track or 0
        """The track that is read."""
        self.start = 0.0
        """The time of the first sample that `blocks` yields, in seconds. It is 0 without `seek`."""

        # These are complete once all blocks have been read.
        self.fault: BrokenAudio | None = None
        self.doubt = ""
        """Why a part may be missing, if the file does not show for certain whether it is."""
        self.gaps: list[tuple[float, float]] = []
        """The start and the end of each span inside the track that has no packets."""
        self.is_seekable = True
        """Whether seeking finds the samples that one pass finds. It does not in concatenated files, for example."""

        self._seek = seek
        self._encoded_rate: int | None = None
        self._stated_samples: int | None = None
        self._has_started = False
        self._seconds = 0.0
        self._block_samples = _BLOCK_SAMPLES // 4 if seek else _BLOCK_SAMPLES
        with ExitStack() as stack:
            if isinstance(source, Pipe):
                self._block_samples = 1
                frames = self._frames_of_pipe(source)
            else:
                stream = open(source, "rb") if isinstance(source, Path) else io.BytesIO(source)  # noqa: SIM115
                data = ByteRange(stack.enter_context(stream))
                frames = self._frames_after_seek(data) if seek else self._frames_of_file(data)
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

    @property
    def manifest_rate(self) -> int:
        """The rate to record in a manifest: `rate`, or for Opus, which always decodes to 48 kHz, the encoder's."""
        return self._encoded_rate or self.rate

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield float32 [samples, channels] with a full scale of 1, a few seconds at a time.

        Of concatenated files, the later ones are converted to the rate and the channels of the first.
        """
        for (rate, channels, _), frames in itertools.groupby(self._remaining, _layout_of):
            blocks = _gather_frames(frames, self._block_samples)
            if channels != self.channels:
                blocks = (np.repeat(block.mean(1, keepdims=True), self.channels, 1) for block in blocks)
            if rate != self.rate:
                self.is_seekable = False
                blocks = _resample_blocks(blocks, rate, self.rate, self.channels)
            yield from blocks
        if self.fault:
            raise self.fault

    def count_samples(self) -> int:
        """Return the number of samples at `rate`: the header's if it is exact, and otherwise by decoding."""
        return self._stated_samples or sum(map(len, self.blocks()))

    def _frames_of_pipe(self, pipe: Pipe) -> Generator[Any, None, None]:
        try:
            container, packets = open_live(pipe)
        except av.FFmpegError:
            raise UnreadableAudio(_NOT_AUDIO) from None
        with container:
            track = self._choose_track(container)
            own = (packet for packet in packets if packet.stream.index == track.index)
            yield from self._decode(container, track, own)

    def _frames_of_file(self, data: ByteRange) -> Generator[Any, None, None]:
        """Yield the frames of a file and of any files that were appended to it, and check that none is missing."""
        part: ByteRange | None = data
        while part is not None:
            try:
                container = open_container(part)
            except av.FFmpegError:
                if self._has_started:
                    self._note_fault("breaks off")
                    return
                if part.read_at(4, 4) == b"ftyp":  # MP4
                    raise BrokenAudio("breaks off before its index, or is damaged. Copy it again.") from None
                raise UnreadableAudio(_NOT_AUDIO) from None
            with container:
                track = self._choose_track(container)
                if part is data:
                    self._encoded_rate, self._stated_samples = _read_header(container, track)
                reader = PacketReader(container, track, part)
                seconds, last_packet_failed = yield from self._decode(container, track, reader.packets())
                if reader.is_truncated(seconds, last_packet_failed):
                    self._note_fault("breaks off")
                self.doubt = self.doubt or reader.doubt(seconds)
                part = reader.next_file()
                self.is_seekable &= part is None and not reader.read_past_header_size

    def _frames_after_seek(self, data: ByteRange) -> Generator[Any, None, None]:
        """Yield the frames from a packet near the time sought, or none if FFmpeg cannot seek there."""
        with suppress(av.FFmpegError), open_container(data) as container:
            track = self._choose_track(container)
            container.seek(int((_start_time(container) + self._seek) / track.time_base), stream=track)
            frames = self._decode(container, track, container.demux(track))
            # Vorbis's timestamps are off wherever its block size changes, so several frames vote on the start.
            first = list(itertools.islice(frames, _VOTING_FRAMES))
            before = np.cumsum([0, *(frame.samples / frame.sample_rate for frame in first)])
            starts = [frame.time - seconds for frame, seconds in zip(first, before) if frame.pts is not None]
            if starts:
                self.start = statistics.median_low(starts) - _start_time(container)
                yield from itertools.chain(first, frames)

    def _choose_track(self, container: Any) -> Any:
        """Return the track that was asked for, or else the default one, or else the first that is no commentary."""
        tracks = list(container.streams.audio)
        if tracks and not self.track:
            self.track = 1 + tracks.index(max(tracks, key=_track_preference))
        if tracks and not 1 <= self.track <= len(tracks):
            raise UnreadableAudio(f"has no audio track {self.track}. Choose one from 1 to {len(tracks)}.")
        if not tracks or tracks[self.track - 1].codec_context is None:
            raise UnreadableAudio("has no audio track that can be read.")
        self.tracks = max(self.tracks, len(tracks))
        return tracks[self.track - 1]

    def _decode(
        self, container: Any, track: Any, packets: Iterable[Any]
    ) -> Generator[Any, None, tuple[float, bool]]:
        """Yield a track's frames, with silence where its timestamps leave a gap.

        Return the seconds that were decoded, and whether the last packet failed to decode.
        """
        decoder = track.codec_context
        if decoder.name == "flac":
            decoder.options = {"err_detect": "crccheck+explode"}
        time_base = float(track.time_base)
        origin = _start_time(container) - self._seconds
        seconds = 0.0
        failed = False
        try:
            for packet in packets:
                try:
                    frames = decoder.decode(packet)
                except av.FFmpegError:
                    # The packet may be a tag, or the first after a seek. It is damage only if more audio follows.
                    if self._has_started or not self._seek:
                        failed = failed or not is_tag(bytes(packet))
                    continue
                if failed and frames and packet is not None and packet.size:
                    self._note_fault("is damaged")
                    failed = False
                for frame in frames:
                    time = None if frame.pts is None else frame.pts * time_base - origin
                    if not self._has_started:
                        self._begin(frame, time)
                    gap = 0.0 if time is None else time - self._seconds
                    if _SHORTEST_GAP < gap < _CLOCK_JUMPS[1]:
                        yield from self._silence(gap)
                    elif time is None or abs(gap) > _SEEK_TOLERANCE:
                        self.is_seekable = False
                        if not _CLOCK_JUMPS[0] < gap < _CLOCK_JUMPS[1]:
                            origin += gap
                    duration = frame.samples / frame.sample_rate
                    seconds += duration
                    self._seconds += duration
                    yield frame
        except av.FFmpegError:
            self._note_fault("is damaged")
        if failed and not self._has_started:
            raise UnreadableAudio("holds no audio that can be decoded. Convert it to WAV or FLAC.")
        return seconds, failed

    def _begin(self, frame: Any, time: float | None) -> None:
        """Take the rate and the channels from the first frame, since headers misstate both for some codecs."""
        self._has_started = True
        self.rate, self.channels, _ = _layout_of(frame)
        if self._seek and time is not None:
            self._seconds = time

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
        self.fault = self.fault or BrokenAudio(f"{what} after {self._seconds:.2f} s. Copy it again.")


class AudioInfo(NamedTuple):
    rate: int
    samples: int
    channels: int

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


def read_info(source: Path | bytes) -> AudioInfo:
    """Return what a manifest says of a file. For WAV, FLAC and Ogg only the header is read, and it is believed."""
    with AudioFile(source) as file:
        samples = round(file.count_samples() * file.manifest_rate / file.rate)
        return AudioInfo(file.manifest_rate, samples, file.channels)


def estimate_seconds(path: Path) -> float:
    """Return a file's duration as FFmpeg reports it, which is quick but may be an estimate from the file's size."""
    with suppress(av.FFmpegError), open(path, "rb") as stream, open_container(ByteRange(stream)) as container:
        if container.streams.audio and (container.duration or 0) > 0:
            return container.duration / av.time_base
    return read_info(path).seconds


def read_span(source: Path | bytes, start: float, seconds: float, rate: int) -> np.ndarray:
    """Return `seconds` of audio from the time `start` on, as float32 [samples, channels] at `rate`.

    There are fewer samples if the file ends sooner. The cost does not grow with `start`, unless seeking fails.
    """
    if start > _PRE_ROLL:
        with AudioFile(source, seek=start - _PRE_ROLL) as file:
            if file.start <= start:
                samples = _take_span(file, start, seconds, rate)
                if len(samples) > max(0.0, seconds - _SHORTEST_GAP) * rate:
                    return samples
    with AudioFile(source) as file:
        return _take_span(file, start, seconds, rate)


def _take_span(file: AudioFile, start: float, seconds: float, rate: int) -> np.ndarray:
    first = round(start * file.rate) - round(file.start * file.rate)
    end = first + round(seconds * file.rate)
    position = 0
    parts = [np.empty((0, file.channels), np.float32)]
    for block in file.blocks():
        if position + len(block) > first:
            parts.append(block[max(0, first - position) : end - position])
        position += len(block)
        if position >= end:
            break
    if file.fault:
        raise file.fault
    return resample(np.concatenate(parts), file.rate, rate)


def holds_audio(path: Path) -> bool:
    """Return whether a file of any name begins with audio."""
    try:
        with AudioFile(path) as file:
            return next(file.blocks(), None) is not None
    except UnreadableAudio as fault:
        return isinstance(fault, BrokenAudio)


def _read_header(container: Any, track: Any) -> tuple[int | None, int | None]:
    """Return the rate that Opus was encoded from, and the number of samples if the format states it exactly."""
    decoder = track.codec_context
    encoded_rate = None
    pre_skip = 0
    if decoder.name in ("opus", "libopus") and len(decoder.extradata or b"") >= 16:
        pre_skip = int.from_bytes(decoder.extradata[10:12], "little")
        input_rate = int.from_bytes(decoder.extradata[12:16], "little")
        encoded_rate = next((rate for rate in _OPUS_RATES if rate >= input_rate > 0), None)
    if container.format.name not in ("wav", "flac", "ogg", "nistsphere") or not track.duration:
        return encoded_rate, None
    return encoded_rate, max(0, round(track.duration * track.time_base * decoder.sample_rate) - pre_skip)


def _start_time(container: Any) -> float:
    return (container.start_time or 0) / av.time_base


def _track_preference(track: Any) -> tuple[bool, bool, bool]:
    marks = av.stream.Disposition
    is_commentary = track.disposition & (marks.comment | marks.visual_impaired)
    return track.codec_context is not None, bool(track.disposition & marks.default), not is_commentary


def _layout_of(frame: Any) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name


def _gather_frames(frames: Iterable[Any], block_samples: int) -> Iterator[np.ndarray]:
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
        samples *= 2.0 ** (1 - 8 * stored.itemsize)
    return samples


def _resample_blocks(
    blocks: Iterable[np.ndarray], rate: int, wanted: int, channels: int
) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(rate, wanted, channels)
    for block in blocks:
        yield resampler.resample_chunk(block)
    yield resampler.resample_chunk(np.empty((0, channels), np.float32), last=True)
