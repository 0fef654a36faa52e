"""Mixing recorded noise, such as MUSAN's, into speech."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.features import resample


@dataclass(frozen=True)
class NoiseConfig:
    enable_musan: bool = False
    """Mix the noise that prepare.sh was given into training utterances. Those are computed from their audio."""
    musan_prob: float = bounded(0.5, 0, 1)
    """The share of utterances that get noise."""
    snr_range: tuple[float, ...] = (10.0, 20.0)
    """The lowest and the highest ratio of speech to noise, in decibels."""

    def __post_init__(self) -> None:
        if len(self.snr_range) != 2 or not -100 <= self.snr_range[0] <= self.snr_range[1] <= 100:
            raise AsrkitError("snr_range must be two numbers of decibels, the lower first, such as 10,20.")


def find_noise(folder: Path) -> list[Path]:
    """Return the audio files anywhere under `folder` that have samples."""
    paths = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in (".wav", ".flac", ".ogg"))
    try:
        paths = [path for path in paths if soundfile.info(path).frames]
    except soundfile.SoundFileError as error:
        raise AsrkitError(f"{error} Replace or remove that file.") from None
    if not paths:
        raise AsrkitError(f"{folder} holds no .wav, .flac or .ogg files. Correct --musan-dir.")
    return paths


def mix(speech: np.ndarray, noise: np.ndarray, snr: float) -> np.ndarray:
    """Return `speech` with `noise`, repeated as needed, at `snr` decibels below it. If either is silent, `speech`."""
    noise = np.resize(noise, len(speech))
    speech_power, noise_power = (float(np.square(each, dtype=np.float64).mean()) for each in (speech, noise))
    if noise_power < 1e-12:
        return speech
    return speech + np.float32((speech_power / noise_power / 10 ** (snr / 10)) ** 0.5) * noise


def add_noise(
    speech: np.ndarray, rate: int, paths: Sequence[str], config: NoiseConfig, rng: np.random.Generator
) -> np.ndarray:
    """Mix in a random stretch of a random file."""
    path = paths[int(rng.integers(len(paths)))]
    try:
        with soundfile.SoundFile(path) as source:
            wanted = len(speech) * source.samplerate // rate + 1
            source.seek(int(rng.integers(max(0, source.frames - wanted) + 1)))
            noise = resample(source.read(wanted, "float32", always_2d=True).mean(1), source.samplerate, rate)
    except soundfile.SoundFileError:
        raise AsrkitError(
            f"{path}: the noise is missing or undecodable. Run prepare.sh with --musan-dir again."
        ) from None
    return mix(speech, noise, rng.uniform(config.snr_range[0], config.snr_range[1]))
