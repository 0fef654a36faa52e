"""Opening a container with PyAV, and checking that FFmpeg read all of it.

FFmpeg reports no error when a file is truncated, when a header states too small a size, or when it stops at the end of
the first of several concatenated files. `PacketReader` compares what was decoded with the length that the file states,
and looks at the bytes that are left.
"""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from types import SimpleNamespace
from typing import IO, Any

import av

_FORMATS = (
    "wav,w64,aiff,au,caf,nistsphere,ircam,voc,sox,flac,wv,ape,tta,shn,"
    "mp3,aac,loas,ac3,eac3,dts,amr,dss,ogg,mov,matroska,asf,avi,flv,mpeg,mpegts,rm"
)
"""FFmpeg's demuxers that read a single file. Playlists and concat lists, which name other files, are left out."""
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
"""PyAV 18 needs this argument to open a file whose tags are not UTF-8. PyAV 19 opens it, and lacks the argument."""

_STATES_SAMPLES = ("aiff", "au", "nistsphere", "flac", "wv", "ape", "tta", "mp3")
_STATES_END_TIME = ("mov", "matroska", "flv", "asf")
_STATES_BYTES = ("wav", "w64", "caf")
"""The formats whose header can state the number of samples, the end of the longest track, or the audio's size."""
_TOLERANCE = 0.15
"""Seconds by which a complete file may be shorter than its header says. Writers count padding differently."""

_SIGNATURES = {
    "wav": rb"(?:RIFF|RF64)....WAVE",
    "w64": rb"riff\x2e\x91\xcf\x11",
    "aiff": rb"FORM....AIF[FC]",
    "caf": rb"caff\x00\x01\x00\x00",
    "mov": rb"\x00\x00\x00.ftyp",
    "flv": rb"FLV\x01.\x00\x00\x00\x09",
}
"""The first bytes of the formats whose demuxer stops after the first of several concatenated files."""
_SIGNATURE_SEARCH_BYTES = 2**24
"""How far after the audio the next file may begin. Indexes and pictures can lie between."""
_PCM_WAV_HEADER = re.compile(rb"RIFF....WAVE.*?fmt ....(?:\x01\x00|\xfe\xff).{10}(..).*?data....", re.DOTALL)
"""All that precedes the first sample. The group is the size of one sample of all channels."""
_WAV_HEADER_BYTES = 1024
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_CHUNK_HEADER = re.compile(rb"\x00?([\w ]{4})(.{4})", re.DOTALL)
_IGNORED_TRAILING_BYTES = 256
_LONGEST_OGG_PAGE = 65_307
_OGG_HEADER_BYTES = 27
_OGG_LAST_PAGE = 4
_MATROSKA_BLOCK_HEADER_BYTES = 4
_MATROSKA_AUDIO_IDS = (b"\xa3", b"\xa0", b"\x1f")
"""The first byte of a simple block, of a block group and of a cluster."""
_MP3_START_BYTES = 4096


class ByteRange:
    """The bytes of a seekable stream from `start` on, as a file. It has no name, so FFmpeg goes by content alone."""

    def __init__(self, stream: IO[bytes] | io.BufferedIOBase, start: int = 0) -> None:
        self._stream = stream
        self._start = start
        self._position = 0
        self.size = stream.seek(0, io.SEEK_END) - start

    def from_offset(self, offset: int) -> ByteRange:
        return ByteRange(self._stream, self._start + offset)

    def read_at(self, offset: int, count: int) -> bytes:
        if not 0 <= offset < self.size:
            return b""
        self._stream.seek(self._start + offset)
        return self._stream.read(count)

    def read(self, count: int) -> bytes:
        data = self.read_at(self._position, count)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position


class Pipe:
    """The `head` that was read from a pipe to find its format, followed by the rest as it arrives."""

    def __init__(self, head: bytes, rest: io.BufferedReader) -> None:
        self.head = head
        self._unread = io.BytesIO(head)
        self._rest = rest

    def read(self, size: int = -1, /) -> bytes:
        return self._unread.read(size) or self._rest.read1(size)


def open_container(data: Any, **options: str) -> Any:
    """Return PyAV's container for an object with `read`. FFmpeg can open no other file and no address from it."""
    limits = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    if isinstance(data, ByteRange) and _PCM_WAV_HEADER.match(data.read_at(0, _WAV_HEADER_BYTES)):
        # By default FFmpeg searches 64 kB of samples for a hidden codec, and then yields tiny packets. Either takes
        # longer than the reading itself.
        limits |= {"max_probe_packets": "1", "max_size": "8192"}
    return av.open(data, "r", container_options=limits | options, **_ANY_TAGS)


def open_live(pipe: Pipe) -> tuple[Any, Iterator[Any]]:
    """Return a pipe's container, and the packets of all its tracks as they arrive.

    FFmpeg would hold back the first 64 kB of a WAV file, which are seconds of speech. So it gets only the header.
    """
    wav = _PCM_WAV_HEADER.match(pipe.head)
    if wav is None:
        container = open_container(pipe, analyzeduration="1", ignore_length="1")
        return container, container.demux()
    container = open_container(io.BytesIO(pipe.head))
    sample_bytes = max(1, int.from_bytes(wav[1], "little"))

    def packets() -> Iterator[Any]:
        pipe.read(wav.end())
        buffer = b""
        while arrived := pipe.read(2**16):
            buffer += arrived
            if whole := len(buffer) - len(buffer) % sample_bytes:
                packet = av.Packet(buffer[:whole])
                packet.stream = container.streams[0]
                yield packet
                buffer = buffer[whole:]

    return container, packets()


def is_tag(data: bytes) -> bool:
    return data.startswith(_TAGS)


def _read_duration(data: Any) -> int | None:
    """Return the duration that FFmpeg reports, in units of `av.time_base`."""
    try:
        with open_container(data) as container:
            return container.duration
    except av.FFmpegError:
        return None


def _is_placeholder(size: float) -> bool:
    """Return whether this is a size in bytes that programs write when they stream: 0, or nearly 2³¹, 2³² or 2⁶³."""
    return size <= 0 or any(0 <= limit - size <= 2**25 for limit in (2**31 + 64, 2**32, 2**63))


class PacketReader:
    """Reads a track's packets, and afterwards tells whether they were the whole recording."""

    def __init__(self, container: Any, track: Any, data: ByteRange) -> None:
        self._container = container
        self._track = track
        self._is_pcm: bool = track.codec_context.name.startswith("pcm_")
        self._format: str = container.format.name.split(",")[0]
        self._data = data
        self._first_byte = 0
        self._end_byte = 0
        self._end_seconds = 0.0
        self._last_was_partial = False
        self.read_past_header_size = False
        """Whether there were more samples than the header counts."""

    def packets(self) -> Iterator[Any]:
        """Yield the track's packets, and then None, which drains a decoder."""
        index = self._track.index
        for packet in self._container.demux():
            if not packet.size:
                continue
            if packet.pos is not None:
                self._first_byte = self._first_byte if self._end_byte else packet.pos
                self._end_byte = max(self._end_byte, packet.pos + packet.size)
            if self._format in _STATES_END_TIME and packet.pts is not None:
                end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                self._end_seconds = max(self._end_seconds, end)
            self._last_was_partial = packet.is_corrupt
            if packet.stream_index == index:
                yield packet
        if self._is_pcm and self._has_uncounted_audio():
            self.read_past_header_size = True
            yield from self._uncounted_packets()
        yield None

    def is_truncated(self, seconds: float, last_packet_failed: bool) -> bool:
        """Return whether the file should go on after the `seconds` that were decoded."""
        stated = self._stated_seconds(seconds)
        if stated is not None and self._format not in _STATES_END_TIME:
            return seconds < stated - _TOLERANCE
        if self._format == "mov" and self._data.read_at(self._end_byte + 4, 4) == b"moof":
            return True  # a fragment is announced, and its audio never comes
        if stated is not None:
            return self._last_was_partial or self._end_seconds < stated - _TOLERANCE
        # The file states no length, so look for a packet that was cut in two.
        if self._format == "ogg":
            return self._last_ogg_flags() is None
        if self._format == "matroska":
            following = self._data.read_at(self._end_byte + _MATROSKA_BLOCK_HEADER_BYTES, 1)
            return last_packet_failed or following in _MATROSKA_AUDIO_IDS
        return last_packet_failed or self._last_was_partial

    def doubt(self, seconds: float) -> str:
        """Return why a part may be missing from a file that is not clearly truncated, or the empty string."""
        if self._format == "ogg":
            # Some recorders never mark the last page, and call recorders leave gaps where nothing was sent.
            if not (self._last_ogg_flags() or 0) & _OGG_LAST_PAGE:
                return "no page is marked as its last"
            stated = float((self._track.duration or 0) * self._track.time_base)
            if seconds < stated - _TOLERANCE:
                return f"its pages hold {seconds:.2f} s, and their times span {stated:.2f} s"
        if self._has_uncounted_audio():
            return f"{self._data.size - self._end_byte:,} bytes follow the audio that its header counts"
        return ""

    def next_file(self) -> ByteRange | None:
        """Return the file that `cat` appended to this one, if the demuxer stopped before it."""
        if self._format not in _SIGNATURES or not self._end_byte:
            return None
        rest = self._data.read_at(self._end_byte, _SIGNATURE_SEARCH_BYTES)
        found = re.search(_SIGNATURES[self._format], rest, re.DOTALL)
        return self._data.from_offset(self._end_byte + found.start()) if found else None

    def _stated_seconds(self, decoded_seconds: float) -> float | None:
        """Return the length that the header states, if it states one.

        Otherwise FFmpeg estimates the length from the file's size, and does not say so. To tell the two apart it is
        asked again without that size: about a pipe, or about an MP3's first frames, whose estimate is harmlessly short.
        """
        if self._format in _STATES_BYTES:
            size = self._stated_bytes()
            if _is_placeholder(size) or not self._end_byte or self._first_byte + size <= self._data.size:
                return decoded_seconds
            return decoded_seconds * size / (self._end_byte - self._first_byte)
        if self._format not in (*_STATES_SAMPLES, *_STATES_END_TIME):
            return None
        duration = self._container.duration
        if self._format == "mp3":
            start = self._data.read_at(0, self._first_byte + _MP3_START_BYTES)
            duration = _read_duration(ByteRange(io.BytesIO(start)))
        elif self._format in ("matroska", "flv"):
            duration = _read_duration(SimpleNamespace(read=self._data.from_offset(0).read))
        if not duration or duration < 0:
            return None
        seconds = duration / av.time_base
        if self._is_pcm and _is_placeholder(round(seconds * (self._track.codec_context.bit_rate or 0) / 8)):
            return None
        return seconds

    def _stated_bytes(self) -> int:
        """Return the audio's size, which stands just before its first byte. FFmpeg hides it if the file is shorter."""
        start = self._first_byte
        signature = self._data.read_at(0, 4)
        if self._format == "caf":
            return self._read_number(">q", start - 12) - 4
        if self._format == "w64":
            return self._read_number("<q", start - 8) - 24
        if signature in (b"RF64", b"BW64"):
            return self._read_number("<q", 28)
        if self._data.read_at(start - 8, 4) == b"data":
            return self._read_number(">I" if signature == b"RIFX" else "<I", start - 4)
        return 0

    def _read_number(self, layout: str, offset: int) -> int:
        size = struct.calcsize(layout)
        return struct.unpack(layout, self._data.read_at(offset, size).ljust(size, b"\0"))[0]

    def _has_uncounted_audio(self) -> bool:
        """Return whether the last packet is followed by bytes that are not a chunk, a tag or another file."""
        left = self._data.size - self._end_byte
        if (
            self._format not in ("wav", "aiff", "caf")
            or not self._end_byte
            or left <= _IGNORED_TRAILING_BYTES
        ):
            return False
        following = self._data.read_at(self._end_byte, 16)
        if is_tag(following.removeprefix(b"\0")):
            return False
        chunk = _CHUNK_HEADER.match(following)
        if chunk is None:
            return True
        size = min(int.from_bytes(chunk[2], "little"), int.from_bytes(chunk[2], "big"))
        return size > left and chunk[1] not in (b"LIST", b"id3 ", b"RIFF", b"RF64", b"FORM", b"caff")

    def _uncounted_packets(self) -> Iterator[Any]:
        """Yield the samples after those that the header counts, as a recorder that crashed leaves them."""
        sample_bytes = self._track.codec_context.bit_rate // (8 * self._track.codec_context.sample_rate)
        self._end_byte -= (self._end_byte - self._first_byte) % sample_bytes
        while self._data.size - self._end_byte >= sample_bytes:
            data = self._data.read_at(self._end_byte, 2**14 * sample_bytes)
            self._end_byte += len(data)
            yield av.Packet(data[: len(data) - len(data) % sample_bytes])

    def _last_ogg_flags(self) -> int | None:
        """Return the flags of the last page, or None if the file ends within a page."""
        tail = self._data.read_at(max(0, self._data.size - 2 * _LONGEST_OGG_PAGE), 2 * _LONGEST_OGG_PAGE)
        start = tail.rfind(b"OggS\0")
        if start < 0 or start + _OGG_HEADER_BYTES > len(tail):
            return None
        table = start + _OGG_HEADER_BYTES
        segments = tail[table - 1]
        end = table + segments + sum(tail[table : table + segments])
        return tail[start + 5] if end <= len(tail) else None
