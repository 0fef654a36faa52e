"""Decoding each recording to its end, to find its true length, its faults and its loudest channel."""

from __future__ import annotations

import errno
import hashlib
import io
import itertools
import json
import os
import stat
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import soundfile

from asrkit.core.atomic import atomic_path
from asrkit.core.fingerprint import fingerprint
from asrkit.core.machine import num_threads
from asrkit.core.scratch import DiskMap
from asrkit.core.textfile import read_lines
from asrkit.core.upgrade import upgrade_probe
from asrkit.corpus.importers.clips import LOUDEST, Audio, Clip
from asrkit.data.audio.files import (
    HIGHEST_RATE,
    LOWEST_RATE,
    AudioFile,
    BrokenAudio,
    UnreadableAudio,
    read_span,
)

_BATCH_SIZE = 512
_READER_VERSION = 3
"""Stored with each probe. Raise it when a change can alter a file's probe, so that all files are decoded again."""
_MEASURED_SECONDS = 30.0
"""Of each clip, at most this much is read to choose its channel."""
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class Probe(NamedTuple):
    """What decoding a recording showed. With 0 samples, the recording cannot be used."""

    rate: int = 0
    samples: int = 0
    channels: int = 0
    loudest: int = 0
    """The channel to use if the corpus names none."""
    copy: str = ""
    """The name of a WAV file in the folder of conversions, which is read in place of the original."""
    kind: str = ""
    """The kind of its problem, if it has one. With samples, the recording is usable in spite of it."""
    cause: str = ""
    """The problem, as the rest of a sentence that begins with the recording's name."""
    channels_differ: bool = False
    """Whether it has two channels with unrelated signals of similar energy, as a telephone call has."""
    digests: Sequence[str] = ()
    """A digest of each channel as 16-bit samples, which a lossless copy in any format shares."""


class _Fault(Exception):
    """A problem that leaves a recording out."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(kind, cause)
        self.kind = kind
        self.cause = cause


def version(audio: Audio) -> str:
    """Return a digest of the audio's place, size and date. The output of a command is assumed never to change."""
    try:
        status = None if audio.command or audio.cut else os.stat(audio.path)
    except (OSError, ValueError):
        status = None
    fields = audio if audio.block else audio[:-1]  # an empty `block` is not part of the digest
    return fingerprint(fields, status and (status.st_size, status.st_mtime_ns))


def _loudest(energy: Any) -> int:
    """Return the first channel, unless another has twice its energy."""
    return int(np.argmax(energy)) if 2 * energy[0] < max(energy) else 0


def probe(audio: Audio, conversions: Path, allow_commands: bool) -> Probe:
    """Return what the recording holds, or what is wrong with it. A failure of the machine is raised.

    Training seeks in the file that a manifest names. Audio that has no such file is copied into `conversions`.
    """
    try:
        source = _fetch(audio, allow_commands)
        found, is_seekable = _measure(source)
        has_own_file = not (audio.command or audio.cut)
        has_utf8_name = not any("\ud800" <= letter <= "\udfff" for letter in audio.path)
        if has_own_file and has_utf8_name and is_seekable:
            return found
        if has_own_file and not is_seekable:
            cause = (
                "is read from a copy as WAV, since seeking in it is unreliable, as when its header is wrong."
            )
            found = found._replace(kind="converted", cause=cause)
        name = f"{version(audio)}.wav"
        rate, samples = _write_copy(source, conversions / name)
        return found._replace(copy=name, rate=rate, samples=samples)
    except _Fault as fault:
        return Probe(kind=fault.kind, cause=fault.cause)
    except BrokenAudio as fault:
        return Probe(kind="truncated audio", cause=str(fault))
    except UnreadableAudio as fault:
        return Probe(kind="undecodable audio", cause=str(fault))


def _fetch(audio: Audio, allow_commands: bool) -> Path | bytes:
    """Return the recording's file, or its bytes if it has no file of its own."""
    if audio.command and not allow_commands:
        raise _Fault("command", "is not read. If you trust the command, give --allow-commands.")
    if audio.cut:
        return _render(audio)
    if audio.command:
        return _output_of(audio.command, audio.path)
    if not _file_size(audio.path):
        raise _Fault("empty audio", "is an empty file.")
    return audio.source()


def _file_size(path: str) -> int:
    missing = _Fault("missing audio", "does not exist.")
    try:
        status = os.stat(path)
    except ValueError:
        raise missing from None
    except OSError as error:
        if error.errno in _NO_SUCH_FILE:
            raise missing from None
        raise
    if not stat.S_ISREG(status.st_mode):
        raise missing
    return status.st_size


def _output_of(command: str, folder: str) -> bytes:
    done = subprocess.run(
        command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    if done.returncode:
        messages = done.stderr.decode(errors="replace").strip().splitlines()
        reason = messages[-1] if messages else f"status {done.returncode}"
        raise _Fault("undecodable audio", f"cannot be read, as the command failed: {reason}")
    return done.stdout


def _render(audio: Audio) -> bytes:
    """Return a lhotse cut's audio as a WAV file."""
    from lhotse.cut.set import deserialize_cut

    def run_command(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") != "command":
            return part
        return part | {"type": "memory", "source": _output_of(part["source"], audio.path)}

    manifest = json.loads(audio.cut, object_hook=run_command)
    wav = io.BytesIO()
    try:
        cut = deserialize_cut(manifest)
        soundfile.write(wav, cut.load_audio().T, cut.sampling_rate, "FLOAT", format="WAV")
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # lhotse passes on whatever its decoders raise
        raise _Fault("undecodable audio", f"cannot be rendered by lhotse: {str(error)[:200]}") from None
    return wav.getvalue()


def _as_16_bits(block: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(np.nan_to_num(block).clip(-1, 1) * 2**15), None, 2**15 - 1).astype("<i2")


def _measure(source: Path | bytes) -> tuple[Probe, bool]:
    """Decode the whole recording. Return its probe, and whether training can seek in it."""
    with AudioFile(source) as file:
        samples = 0
        products = np.zeros((file.channels, file.channels))
        digests = [hashlib.sha256() for _ in range(file.channels)]
        for block in file.blocks():
            samples += len(block)
            products += np.einsum("tc,td->cd", block, block)
            for digest, channel in zip(digests, _as_16_bits(block).T):
                digest.update(channel.tobytes())
    energy = products.diagonal()
    if file.doubt:
        cause = f"may lack a part: {file.doubt}. If {samples / file.rate:.2f} s is its full length, convert it to FLAC."
        raise _Fault("truncated audio", cause)
    if not energy.any():
        raise _Fault("empty audio", "holds only digital silence." if samples else "has no samples.")
    if not np.isfinite(energy).all():
        raise _Fault("undecodable audio", "has samples that are not numbers.")
    if not LOWEST_RATE <= file.rate <= HIGHEST_RATE:
        raise _Fault(
            "undecodable audio", f"has a sampling rate of {file.rate} Hz, which is too low or too high."
        )
    found = Probe(
        rate=file.manifest_rate,
        samples=round(samples * file.manifest_rate / file.rate),
        channels=file.channels,
        loudest=_loudest(energy),
        channels_differ=_channels_differ(products),
        digests=[digest.hexdigest()[:16] for digest in digests],
    )
    if file.tracks > 1:
        found = found._replace(
            kind="several tracks", cause=f"has {file.tracks} audio tracks. The default one is read."
        )
    return found, file.is_seekable


def _channels_differ(products: np.ndarray) -> bool:
    """`products` is [channels, channels], the inner products of the channels' samples."""
    energy = products.diagonal()
    if len(energy) != 2:
        return False
    return bool(energy.max() < 10 * energy.min() and products[0, 1] ** 2 < 0.01 * energy.prod())


def _write_copy(source: Path | bytes, path: Path) -> tuple[int, int]:
    """Write the recording as 16-bit WAV, and return its rate and its number of samples."""
    samples = 0
    try:
        with (
            AudioFile(source) as file,
            atomic_path(path) as partial,
            av.open(f"file:{partial}", "w", format="wav", options={"rf64": "auto"}) as copy,
        ):
            layout = f"{file.channels} channels"
            track = copy.add_stream("pcm_s16le", rate=file.rate, layout=layout)
            for block in filter(len, file.blocks()):
                packet = av.Packet(_as_16_bits(block).tobytes())
                packet.stream = track
                packet.pts = packet.dts = samples
                copy.mux(packet)
                samples += len(block)
    except OSError as error:
        if not isinstance(error, av.FFmpegError):
            raise
        # PyAV names no file when a write fails, and the user needs to know which disk is full.
        raise OSError(error.errno, error.strerror, str(path)) from None
    return file.rate, samples


def probe_all(
    recordings: Iterable[Audio], conversions: Path, allow_commands: bool, name: str = "probes"
) -> Iterator[tuple[str, Probe]]:
    """Yield each recording's version and probe, decoding on all cores.

    The probes are cached in `conversions`/`name`.jsonl. Faults are not cached, since their cause may go away.
    """
    path = conversions / f"{name}.jsonl"
    cache = DiskMap()
    for _, line in read_lines(path) if path.is_file() else ():
        key, fields, *reader_version = json.loads(line)
        if reader_version == [_READER_VERSION]:
            cache.add(key, upgrade_probe(fields))

    def recall_or_probe(audio: Audio, stored: list[Any] | None) -> Probe:
        if stored and (allow_commands or not audio.command):
            found = Probe(*stored)
            if not found.copy or (conversions / found.copy).is_file():
                return found
        return probe(audio, conversions, allow_commands)

    waiting = iter(recordings)
    with (
        atomic_path(path) as partial,
        partial.open("w") as stream,
        ThreadPoolExecutor(num_threads()) as pool,
    ):
        while batch := list(itertools.islice(waiting, _BATCH_SIZE)):
            keys = [version(audio) for audio in batch]
            stored = [cache.get(key, use=False) for key in keys]
            for key, found in zip(keys, pool.map(recall_or_probe, batch, stored)):
                if found.samples:
                    stream.write(json.dumps([key, found, _READER_VERSION]) + "\n")
                yield key, found


def assign_channels(clips: list[Clip], probe: Probe, conversions: Path) -> list[Clip]:
    """Return the clips of one recording, each with a channel.

    Each speaker gets the channel on which they are loudest, as in a telephone call. With only one speaker or none
    named, each clip gets its own loudest channel.
    """
    unassigned = [clip for clip in clips if clip.channel == LOUDEST]
    if probe.channels == 1 or len(unassigned) < 2:
        return [clip._replace(channel=probe.loudest) if clip.channel == LOUDEST else clip for clip in clips]

    source = conversions / probe.copy if probe.copy else clips[0].audio.source()
    has_speakers = len({clip.speaker for clip in unassigned}) > 1
    groups = {clip: clip.speaker if has_speakers else clip for clip in unassigned}
    energies: dict[object, np.ndarray] = defaultdict(lambda: np.zeros(probe.channels))
    for clip in unassigned:
        if 0 <= clip.start * probe.rate < probe.samples - 1:
            seconds = (
                min(_MEASURED_SECONDS, clip.end - clip.start) if clip.end > clip.start else _MEASURED_SECONDS
            )
            energies[groups[clip]] += np.square(read_span(source, clip.start, seconds, probe.rate)).sum(0)
    return [
        clip._replace(channel=_loudest(energies[groups[clip]])) if clip in groups else clip for clip in clips
    ]
