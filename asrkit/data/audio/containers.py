"""Opening a container safely, and telling whether its packets were all of the recording.

FFmpeg takes the end of a file for the end of the audio, and believes a header that states too little. It reports
neither. So what it read is compared here with what the file promises, and with the bytes that are left.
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
"""FFmpeg's demuxers that read one file. Playlists and concat lists, which name other files, are not among them."""
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
"""Up to 18, PyAV needs this to open a file whose tags are not UTF-8. From 19 it opens them, and lacks the argument."""

_COUNT_SAMPLES = ("aiff", "au", "nistsphere", "flac", "wv", "ape", "tta", "mp3")
"""The header of these can give the length of the audio."""
_COUNT_TIME = ("mov", "matroska", "flv", "asf")
"""The header of these can give the time at which the longest track ends."""
_COUNT_BYTES = ("wav", "w64", "caf")
"""The header of these can give the size of the audio."""
_SLACK = 0.15
"""Seconds by which a whole file can fall short of its header. Writers count padding and last buffers differently."""

_SIGNATURES = {
    "wav": rb"(?:RIFF|RF64)....WAVE",
    "w64": rb"riff\x2e\x91\xcf\x11",
    "aiff": rb"FORM....AIF[FC]",
    "caf": rb"caff\x00\x01\x00\x00",
    "mov": rb"\x00\x00\x00.ftyp",
    "flv": rb"FLV\x01.\x00\x00\x00\x09",
}
"""How those files begin whose demuxers stop at the end of the first, when several were joined."""
_WAV_HEADER = re.compile(rb"RIFF....WAVE.*?fmt ....(?:\x01\x00|\xfe\xff).{10}(..).*?data....", re.DOTALL)
"""Of integer samples, up to the first. Its group is the size of one sample of all channels."""
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_CHUNK_HEADER = re.compile(rb"\x00?([\w ]{4})(.{4})", re.DOTALL)
_SEARCHED_BYTES = 2**24
"""How far behind the audio a joined file may begin. Indexes and pictures lie between."""
_SPARE_BYTES = 256
_LONGEST_OGG_PAGE = 65_307
_OGG_HEADER_BYTES = 27
_OGG_LAST_PAGE = 4
_MATROSKA_BLOCK_HEADER_BYTES = 4
_MATROSKA_AUDIO_IDS = (b"\xa3", b"\xa0", b"\x1f")
"""How a simple block, a group of blocks and a cluster begin."""
_MP3_START_BYTES = 4096


class ByteRange:
    """A seekable stream from `start` on, as a file of its own. It has no name, so its content alone counts."""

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
    """The `head` that was taken from a pipe to probe it, and then the rest as it arrives."""

    def __init__(self, head: bytes, rest: io.BufferedReader) -> None:
        self.head = head
        self._unread = io.BytesIO(head)
        self._rest = rest

    def read(self, size: int = -1, /) -> bytes:
        return self._unread.read(size) or self._rest.read1(size)


def open_live(pipe: Pipe) -> tuple[Any, Iterator[Any]]:
    """Return a pipe's container, and the packets of all its tracks as they arrive.

    FFmpeg would hold back the first 64 kB of a WAV file, which are seconds of speech. So it gets only the header.
    """
    wav = _WAV_HEADER.match(pipe.head)
    if wav is None:
        container = open_container(pipe, analyzeduration="1", ignore_length="1")
        return container, container.demux()
    container = open_container(io.BytesIO(pipe.head))
    sample_bytes = max(1, int.from_bytes(wav[1], "little"))

    def packets() -> Iterator[Any]:
        pipe.read(wav.end())
        held = b""
        while arrived := pipe.read(2**16):
            held += arrived
            if whole := len(held) - len(held) % sample_bytes:
                packet = av.Packet(held[:whole])
                packet.stream = container.streams[0]
                yield packet
                held = held[whole:]

    return container, packets()


def open_container(data: Any, **options: str) -> Any:
    """Return PyAV's container for an object with `read`. It can open no other file and no address."""
    limits = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    return av.open(data, "r", container_options=limits | options, **_ANY_TAGS)


def _duration_of(data: Any) -> int | None:
    """Return FFmpeg's idea of a file's length, in units of `av.time_base`."""
    try:
        with open_container(data) as container:
            return container.duration
    except av.FFmpegError:
        return None


def is_mp4(data: ByteRange) -> bool:
    return data.read_at(4, 4) == b"ftyp"


def is_tag(data: bytes) -> bool:
    return data.startswith(_TAGS)


def _is_placeholder(size: int) -> bool:
    """Return whether this is a size that programs write when they stream: 0, or nearly 2³¹ or 2³²."""
    return size <= 0 or any(0 <= limit - size <= 2**25 for limit in (2**31 + 64, 2**32, 2**63))


class Extent:
    """Reads a container's packets, and keeps track of how far they reach in bytes and in time."""

    def __init__(self, container: Any, track: Any, data: ByteRange) -> None:
        self._container = container
        self._track = track
        self._codec: str = self._track.codec_context.name
        self._format: str = container.format.name.split(",")[0]
        self._data = data
        self._first_byte: int | None = None
        self._end_byte = 0
        self._end_seconds = 0.0
        self._last_was_partial = False

    def packets(self) -> Iterator[Any]:
        """Yield the track's packets, and then None, which drains a decoder."""
        for packet in self._container.demux():
            if not packet.size:
                continue
            if packet.pos is not None:
                self._first_byte = packet.pos if self._first_byte is None else self._first_byte
                self._end_byte = max(self._end_byte, packet.pos + packet.size)
            if self._format in _COUNT_TIME and packet.pts is not None:
                end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                self._end_seconds = max(self._end_seconds, end)
            self._last_was_partial = packet.is_corrupt
            if packet.stream_index == self._track.index:
                yield packet
        if self._codec.startswith("pcm_") and self._has_unread_audio():
            yield from self._unread_packets()
        yield None

    def is_cut_short(self, seconds: float, failed_at_end: bool) -> bool:
        """Return whether the file shows that it should go on, after `seconds` of it have been decoded."""
        if self._format in _COUNT_BYTES:
            held = self._end_byte - (self._first_byte or 0)
            return seconds * self._missing_bytes() > _SLACK * held
        if self._format == "ogg":
            return self._last_ogg_flags() is None
        if self._format == "mov" and self._data.read_at(self._end_byte + 4, 4) == b"moof":
            return True  # a fragment is announced, and its audio never comes
        stated = self._stated_seconds()
        if stated is None and self._format == "matroska":
            following = self._data.read_at(self._end_byte + _MATROSKA_BLOCK_HEADER_BYTES, 1)
            return failed_at_end or following in _MATROSKA_AUDIO_IDS
        if stated is None:
            return failed_at_end or self._last_was_partial
        if self._format in _COUNT_TIME:
            return self._last_was_partial or self._end_seconds < stated - _SLACK
        return seconds < stated - _SLACK

    def doubt(self, seconds: float) -> str:
        """Return why a part may be missing from a file that is not plainly cut short, or nothing."""
        if self._format == "ogg":
            # Some recorders never mark a last page, and those of calls leave gaps where nothing was sent.
            if not (self._last_ogg_flags() or 0) & _OGG_LAST_PAGE:
                return "no page is marked as its last"
            stated = float((self._track.duration or 0) * self._track.time_base)
            if seconds < stated - _SLACK:
                return f"its pages hold {seconds:.2f} s, and their times span {stated:.2f} s"
        if self._has_unread_audio():
            return f"{self._data.size - self._end_byte:,} bytes follow the audio that its header counts"
        return ""

    def joined_file(self) -> ByteRange | None:
        """Return the file that follows this one's audio, as `cat` leaves it, if the demuxer stopped before it."""
        if self._format not in _SIGNATURES or not self._end_byte:
            return None
        rest = self._data.read_at(self._end_byte, _SEARCHED_BYTES)
        found = re.search(_SIGNATURES[self._format], rest, re.DOTALL)
        return self._data.from_offset(self._end_byte + found.start()) if found else None

    def _stated_seconds(self) -> float | None:
        """Return the length that the header gives, if it gives one.

        Where the header is silent, FFmpeg guesses from the file's size, and does not say so. So it is asked
        again without that size: about a pipe, or about an MP3's first frames, of which a guess is harmlessly short.
        """
        if self._format not in (*_COUNT_SAMPLES, *_COUNT_TIME):
            return None
        duration = self._container.duration
        if self._format == "mp3":
            start = self._data.read_at(0, (self._first_byte or 0) + _MP3_START_BYTES)
            duration = _duration_of(ByteRange(io.BytesIO(start)))
        elif self._format in ("matroska", "flv"):
            duration = _duration_of(SimpleNamespace(read=self._data.from_offset(0).read))
        if not duration or duration < 0:
            return None
        seconds = duration / av.time_base
        if self._codec.startswith("pcm_") and _is_placeholder(
            round(seconds * (self._track.codec_context.bit_rate or 0) / 8)
        ):
            return None
        return seconds

    def _missing_bytes(self) -> int:
        """Return how far the audio's size, which stands just before it, reaches past the end of the file."""
        start = self._first_byte
        if start is None:
            return 0
        signature = self._data.read_at(0, 4)
        if self._format == "caf":
            size = self._number(">q", start - 12) - 4
        elif self._format == "w64":
            size = self._number("<q", start - 8) - 24
        elif signature in (b"RF64", b"BW64"):
            size = self._number("<q", 28)
        elif self._data.read_at(start - 8, 4) == b"data":
            size = self._number(">I" if signature == b"RIFX" else "<I", start - 4)
        else:
            return 0
        return 0 if _is_placeholder(size) else start + size - self._data.size

    def _number(self, layout: str, offset: int) -> int:
        size = struct.calcsize(layout)
        return struct.unpack(layout, self._data.read_at(offset, size).ljust(size, b"\0"))[0]

    def _has_unread_audio(self) -> bool:
        """Return whether what follows the last packet is neither a chunk, a tag nor another file."""
        unread = self._data.size - self._end_byte
        if self._format not in ("wav", "aiff", "caf") or not self._end_byte or unread <= _SPARE_BYTES:
            return False
        following = self._data.read_at(self._end_byte, 16)
        if is_tag(following.removeprefix(b"\0")):
            return False
        chunk = _CHUNK_HEADER.match(following)
        if chunk is None:
            return True
        size = min(int.from_bytes(chunk[2], "little"), int.from_bytes(chunk[2], "big"))
        return size > unread and chunk[1] not in (b"LIST", b"id3 ", b"RIFF", b"RF64", b"FORM", b"caff")

    def _unread_packets(self) -> Iterator[Any]:
        """Yield the samples beyond those that the header counts, as a recorder that crashed leaves them."""
        sample_bytes = self._track.codec_context.bit_rate // (8 * self._track.codec_context.sample_rate)
        self._end_byte -= (self._end_byte - (self._first_byte or 0)) % sample_bytes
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
