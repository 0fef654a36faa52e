"""Decoding one recording to its end, to learn what it really holds."""

from __future__ import annotations

import io
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from asrkit.core.atomic import atomic_path
from asrkit.core.fingerprint import fingerprint
from asrkit.data.audio_files import open_sequential
from asrkit.data.audio_stream import HIGHEST_RATE, LOWEST_RATE
from asrkit.data.importers.clips import Audio

_BLOCK = 2**16
_SLACK = 0.1
"""Seconds by which a header may be wrong without harm."""
_CONTAINERS = "mov,mp4,m4a,matroska,webm,aac,asf,nistsphere,amr,wav,ogg,caf"
"""ffmpeg may take a file for these, and for no playlist, which could name other files or addresses."""


class Probe(NamedTuple):
    rate: int = 0
    samples: int = 0
    channels: int = 0
    loudest: int = 0
    copy: str = ""
    """The name of a WAV file in the folder of conversions, which is read in place of the original."""
    kind: str = ""
    cause: str = ""
    """A problem. If there are samples, it has been repaired."""
    apart: bool = False
    """Two channels carry different sounds of like strength."""


class _Fault(Exception):
    """Its arguments are a problem's kind and cause."""


def version(audio: Audio) -> str:
    """Return what changes when the audio does, without reading it. A command is taken never to change."""
    try:
        status = None if audio.command or audio.cut else os.stat(audio.path)
    except (OSError, ValueError):
        status = None
    return fingerprint(audio, status and (status.st_size, status.st_mtime_ns))


def _output_of(command: str | list[str], folder: str | None) -> bytes:
    done = subprocess.run(
        command,
        shell=isinstance(command, str),
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
        raise _Fault("undecodable audio", f"cannot be had: {said[-1]}")
    return done.stdout


def _rendered(cut_json: str) -> bytes:
    from lhotse.cut.set import deserialize_cut

    try:
        cut, stream = deserialize_cut(json.loads(cut_json)), io.BytesIO()
        soundfile.write(stream, cut.load_audio().T, cut.sampling_rate, "FLOAT", format="WAV")
    except Exception as error:  # lhotse passes on whatever its decoders raise
        raise _Fault("undecodable audio", f"cannot be rendered by lhotse: {str(error)[:200]}") from None
    return stream.getvalue()


def _source(audio: Audio, allow_commands: bool) -> Path | bytes:
    if audio.command and not allow_commands:
        raise _Fault("command", "is not fetched. If you trust the command, give --allow-commands.")
    if audio.command or audio.cut:
        return _output_of(audio.command, audio.path) if audio.command else _rendered(audio.cut)
    if not os.path.isfile(audio.path):
        raise _Fault("missing audio", "does not exist.")
    if not os.path.getsize(audio.path):
        raise _Fault("empty audio", "has no bytes.")
    if not audio.size:
        return Path(audio.path)
    with open(audio.path, "rb") as shard:
        return os.pread(shard.fileno(), audio.size, audio.offset)


def _through_ffmpeg(source: Path | bytes) -> bytes:
    if not isinstance(source, Path) or not shutil.which("ffmpeg"):
        raise _Fault(
            "undecodable audio", "is not audio that can be read. Formats such as M4A need ffmpeg on PATH."
        )
    limits = ["-protocol_whitelist", "file", "-format_whitelist", _CONTAINERS]
    return _output_of(
        ["ffmpeg", "-v", "error", "-xerror", *limits, "-i", f"file:{source}", "-vn", "-f", "wav", "-"], None
    )


def _blocks(file: soundfile.SoundFile) -> Iterator[np.ndarray]:
    try:
        while len(block := file.read(_BLOCK, "float32", always_2d=True)):
            yield block
    except soundfile.SoundFileError:
        raise _Fault("truncated audio", "breaks off or is damaged. Copy it again.") from None


def _measured(source: Path | bytes) -> tuple[Probe, int]:
    """Also return how many samples the header gives."""
    with open_sequential(source) as file:
        samples, products, rate = 0, np.zeros((file.channels, file.channels)), file.samplerate
        for block in _blocks(file):
            samples, products = samples + len(block), products + np.einsum("tc,td->cd", block, block)
    energy = products.diagonal()
    exact = file.format == "FLAC" and file.header_frames < 2**60
    if file.truncated or (exact and samples < file.header_frames):
        raise _Fault("truncated audio", f"breaks off after {samples / rate:.2f} s. Copy it again.")
    if not energy.any():
        raise _Fault("empty audio", "holds only digital silence." if samples else "has no samples.")
    if not np.isfinite(energy).all() or not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise _Fault(
            "undecodable audio", f"has samples that are not numbers, or no rate for speech ({rate} Hz)."
        )
    apart = (
        len(energy) == 2 and energy.max() < 10 * energy.min() and products[0, 1] ** 2 < 0.01 * energy.prod()
    )
    return Probe(rate, samples, len(energy), loudest(energy), apart=bool(apart)), file.header_frames


def loudest(energy: Any) -> int:
    """Return the first channel, unless another has twice its energy."""
    return int(np.argmax(energy)) if 2 * energy[0] < max(energy) else 0


def _copy(source: Path | bytes, path: Path) -> None:
    with (
        open_sequential(source) as file,
        atomic_path(path) as partial,
        soundfile.SoundFile(partial, "w", file.samplerate, file.channels, "PCM_16", format="RF64") as copy,
    ):
        for block in _blocks(file):
            copy.write(block)


def probe(audio: Audio, conversions: Path, allow_commands: bool) -> Probe:
    """What an ordinary reader could not get from the original is copied into `conversions`."""
    try:
        source, kind, cause = _source(audio, allow_commands), "", ""
        try:
            found, stated = _measured(source)
        except soundfile.SoundFileError:
            source, kind, cause = _through_ffmpeg(source), "converted", "is read through ffmpeg."
            found, stated = _measured(source)
        wrong = abs(stated - found.samples) > _SLACK * found.rate
        if wrong and not (kind or audio.command):
            kind, cause = (
                "misstated length",
                f"lasts {found.samples / found.rate:.2f} s, whatever its header says.",
            )
        unreadable_name = any("\ud800" <= letter <= "\udfff" for letter in audio.path)
        if wrong or unreadable_name or (isinstance(source, bytes) and not audio.size):
            _copy(source, conversions / (name := f"{version(audio)}.wav"))
            return found._replace(copy=name, kind=kind, cause=cause)
        return found._replace(samples=min(found.samples, stated))
    except _Fault as fault:
        return Probe(kind=fault.args[0], cause=fault.args[1])
    except (OSError, soundfile.SoundFileError) as error:
        if isinstance(error, OSError) and error.filename != audio.path:
            raise
        return Probe(
            kind="undecodable audio", cause=f"cannot be read: {getattr(error, 'strerror', 'not audio')}."
        )
