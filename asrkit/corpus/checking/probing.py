"""Decoding one recording to its end, to learn what it really holds."""

from __future__ import annotations

import errno
import hashlib
import io
import json
import os
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import soundfile

from asrkit.core.atomic import atomic_path
from asrkit.core.fingerprint import fingerprint
from asrkit.corpus.importers.clips import Audio
from asrkit.data.audio.files import HIGHEST_RATE, LOWEST_RATE, AudioFile, BrokenAudio, UnreadableAudio

_SLACK = 0.1
"""Seconds by which a header may be wrong without harm."""
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class Probe(NamedTuple):
    """What a recording holds. One without samples cannot be used."""

    rate: int = 0
    samples: int = 0
    channels: int = 0
    loudest: int = 0
    """The channel to use when nothing names one."""
    copy: str = ""
    """The name of a WAV file in the folder of conversions, which is read in place of the original."""
    kind: str = ""
    """The kind of its problem, if it has one. If there are samples, the problem has been repaired."""
    cause: str = ""
    """The problem, as a sentence that lacks the recording as its subject."""
    apart: bool = False
    """Two channels carry different sounds of like strength."""
    sounds: Sequence[str] = ()
    """A digest of each channel as 16-bit samples, which a lossless copy in any format shares."""


class _Fault(Exception):
    """A problem that leaves a recording out."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(kind, cause)
        self.kind = kind
        self.cause = cause


def version(audio: Audio) -> str:
    """Return what changes when the audio does, without reading it. A command is taken never to change."""
    try:
        status = None if audio.command or audio.cut else os.stat(audio.path)
    except (OSError, ValueError):
        status = None
    fields = audio if audio.block else audio[:-1]  # stored features depend on the versions without a block
    return fingerprint(fields, status and (status.st_size, status.st_mtime_ns))


def loudest(energy: Any) -> int:
    """Return the first channel, unless another has twice its energy."""
    return int(np.argmax(energy)) if 2 * energy[0] < max(energy) else 0


def probe(audio: Audio, conversions: Path, allow_commands: bool) -> Probe:
    """Return what the recording holds, or what is wrong with it. A failure of the machine is raised.

    Features are computed through lhotse, which needs a file that libsndfile can seek in. Any other recording
    is copied into `conversions`.
    """
    try:
        source = _fetch(audio, allow_commands)
        found, tracks = _measure(source)
        found, usable = _as_libsndfile_has_it(found, source)
        if tracks > 1:
            cause = f"has {tracks} audio tracks. The default one is read from a copy as WAV."
            found = found._replace(kind="converted", cause=cause)
        if audio.command and found.kind == "misstated length":
            found = found._replace(kind="", cause="")  # a program cannot know the length of what it streams
        has_own_file = not (audio.command or audio.cut)
        has_plain_name = not any("\ud800" <= letter <= "\udfff" for letter in audio.path)
        if usable and has_own_file and has_plain_name:
            return found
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
        raise _Fault("command", "is not fetched. If you trust the command, give --allow-commands.")
    if audio.cut:
        return _render(audio)
    if audio.command:
        return _output_of(audio.command, audio.path)
    if not _file_size(audio.path):
        raise _Fault("empty audio", "has no bytes.")
    return audio.read() if audio.size else Path(audio.path)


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
        raise _Fault("undecodable audio", f"cannot be had: {reason}")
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


def _measure(source: Path | bytes) -> tuple[Probe, int]:
    """Return what decoding all of the recording shows, and its number of audio tracks."""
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
        cause = (
            f"may lack a part: {file.doubt}. If its {samples / file.rate:.2f} s are all, convert it to FLAC."
        )
        raise _Fault("truncated audio", cause)
    if not energy.any():
        raise _Fault("empty audio", "holds only digital silence." if samples else "has no samples.")
    if not np.isfinite(energy).all():
        raise _Fault("undecodable audio", "has samples that are not numbers.")
    if not LOWEST_RATE <= file.rate <= HIGHEST_RATE:
        raise _Fault("undecodable audio", f"has no rate for speech ({file.rate} Hz).")
    found = Probe(file.rate, samples, file.channels, loudest(energy), apart=_are_apart(products))
    return found._replace(sounds=[digest.hexdigest()[:16] for digest in digests]), file.tracks


def _are_apart(products: np.ndarray) -> bool:
    """Return whether there are two channels, of like strength and unrelated, given their inner products."""
    energy = products.diagonal()
    if len(energy) != 2:
        return False
    return bool(energy.max() < 10 * energy.min() and products[0, 1] ** 2 < 0.01 * energy.prod())


def _as_libsndfile_has_it(found: Probe, source: Path | bytes) -> tuple[Probe, bool]:
    """Return the probe in libsndfile's terms and True, or with the reason why that misreads it and False."""
    try:
        header = soundfile.info(os.fsencode(source) if isinstance(source, Path) else io.BytesIO(source))
    except soundfile.SoundFileError:
        return found._replace(kind="converted", cause="is read from a copy as WAV."), False
    seconds = found.samples / found.rate
    if abs(header.duration - seconds) > _SLACK or header.channels != found.channels:
        cause = f"lasts {seconds:.2f} s, whatever its header says."
        return found._replace(kind="misstated length", cause=cause), False
    # FFmpeg decodes Opus at 48 kHz, and libsndfile at the rate that it was encoded from.
    samples = min(header.frames, round(seconds * header.samplerate))
    return found._replace(rate=header.samplerate, samples=samples), True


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
