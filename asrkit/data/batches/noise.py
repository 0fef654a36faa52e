"""Mixing recorded noise, such as MUSAN's, into speech."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.features import resample

SILENT_POWER = 1e-12
"""Noise with a mean square below this is not mixed in."""
_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3")


@dataclass(frozen=True)
class NoiseConfig:
    enable_musan: bool = False
    """Mix the noise that prepare.sh was given into training utterances, which are then computed from their audio.
    A new run does so if there is any."""
    musan_prob: float = bounded(0.5, 0, 1)
    """The share of utterances that get noise."""
    snr_range: tuple[float, ...] = (10.0, 20.0)
    """The lowest and the highest ratio of speech to noise, in decibels."""

    def __post_init__(self) -> None:
        if len(self.snr_range) != 2 or not -100 <= self.snr_range[0] <= self.snr_range[1] <= 100:
            raise AsrkitError("snr_range must be two numbers of decibels, the lower first, such as 10,20.")


def find_noise(folder: Path, flag: str = "--musan-dir") -> list[Path]:
    """Return the audio files anywhere under `folder`, which `flag` names, that have samples."""
    paths = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in _SUFFIXES)
    try:
        paths = [path for path in paths if soundfile.info(path).frames]
    except soundfile.SoundFileError as error:
        raise AsrkitError(f"{error} Replace or remove that file.") from None
    if not paths:
        raise AsrkitError(f"{folder} holds no .wav, .flac, .ogg, .opus or .mp3 files. Correct {flag}.")
    return paths


class Noise(NamedTuple):
    samples: np.ndarray
    """At the speech's rate. They are repeated or cut to its length."""
    snr: float
    """How far below the speech it is to be, in decibels."""


def _power(samples: np.ndarray) -> float:
    return float(np.square(samples, dtype=np.float64).mean())


def mix(speech: np.ndarray, noise: np.ndarray, snr: float) -> np.ndarray:
    """Return `speech` with `noise`, repeated as needed, at `snr` decibels below it. If either is silent, `speech`."""
    noise = np.resize(noise, len(speech))
    noise_power = _power(noise)
    if noise_power < SILENT_POWER:
        return speech
    gain = (_power(speech) / noise_power / 10 ** (snr / 10)) ** 0.5
    return speech + np.float32(gain) * noise


@contextmanager
def _opened(path: str | Path) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(path) as source:
            yield source
    except soundfile.SoundFileError:
        raise AsrkitError(
            f"{path}: the noise is missing or undecodable. Replace it, and if it is from --musan-dir, "
            "run prepare.sh again."
        ) from None


def random_stretch(path: str | Path, length: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return about `length` samples at `rate` from anywhere in a file, or all of a shorter one."""
    with _opened(path) as source:
        wanted = length * source.samplerate // rate + 1
        source.seek(int(rng.integers(max(0, source.frames - wanted) + 1)))
        channels = source.read(wanted, "float32", always_2d=True)
        mono = channels[:, 0] if source.channels == 1 else channels.mean(1)
        return resample(mono, source.samplerate, rate)


class NoiseFiles:
    """A file is drawn in proportion to its duration, so that every second of noise is as likely as any other."""

    def __init__(self, paths: Sequence[str], config: NoiseConfig) -> None:
        self._paths = paths
        self.config = config
        seconds = []
        for path in paths:
            with _opened(path) as source:
                seconds.append(source.frames / source.samplerate)
        self._ends = np.cumsum(seconds)

    def draw(self, length: int, rate: int, rng: np.random.Generator) -> Noise:
        """Return a random stretch, for `length` samples of speech at `rate`."""
        path = self._paths[np.searchsorted(self._ends, rng.random() * self._ends[-1])]
        lowest, highest = self.config.snr_range
        return Noise(random_stretch(path, length, rate, rng), rng.uniform(lowest, highest))
