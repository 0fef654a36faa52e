"""Augmentation of audio: reverberation, additive noise, and telephone and codec channels.

Each is a named condition. MUSAN's noise is one more background beside music, babble and coloured noise, with its own
probability and its own range of signal-to-noise ratios. Training draws conditions at random, and `decode.py
--conditions` applies one at a time.
"""

from __future__ import annotations

import copy
import functools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.audio.files import AUDIO_ENDINGS, UnreadableAudio, estimate_seconds, read_span
from asrkit.data.audio.resampling import resample
from asrkit.data.augmentation.simulation import (
    LONGEST_SECONDS,
    apply_codec,
    apply_telephone,
    reverberate,
    simulate_rir,
    synthesize_music,
    synthesize_noise,
)
from asrkit.data.utterances import Utterance

BACKGROUNDS = ("music", "babble", "noise", "white noise")
CONDITIONS = ("room", *BACKGROUNDS, "telephone", "codec")
"""Those that need no prepared noise."""

_BABBLE_VOICES = (3, 6)
_BABBLE_POOL = 100
"""Babble draws from this many evenly spaced utterances. They stay in memory, 38 MB at 16 kHz."""
_SILENT_POWER = 1e-12
"""A background with a mean square below this is not mixed in."""
_RIR_ONSET = 0.1
"""A recorded room impulse response (RIR) is taken to begin where it first reaches this share of its peak."""
_LONGEST_RIR_SECONDS = 3.0


def _check_snr_range(name: str, snr_range: Sequence[float], example: str) -> None:
    if len(snr_range) != 2 or not -100 <= snr_range[0] <= snr_range[1] <= 100:
        raise AsrkitError(f"{name} must be two numbers of decibels, the lower first, such as {example}.")


@dataclass(frozen=True)
class NoiseConfig:
    enable_musan: bool | None = None
    """Mix the noise that prepare.sh was given into training utterances, whose features are then computed from
    audio. If unset, it is on when there is such noise."""
    musan_prob: float = bounded(0.5, 0, 1)
    """The probability that an utterance gets that noise."""
    snr_range: tuple[float, ...] = (10.0, 20.0)
    """The lowest and the highest signal-to-noise ratio for that noise, in decibels."""

    def __post_init__(self) -> None:
        _check_snr_range("snr_range", self.snr_range, "10,20")


@dataclass(frozen=True)
class RecordedSources:
    rooms_dir: Path | None = None
    """A folder of room impulse responses (RIRs), as audio files. Without it, RIRs are simulated."""
    music_dir: Path | None = None
    """A folder of music. Without it, music is synthesised."""


@dataclass(frozen=True)
class ConditionConfig(RecordedSources):
    room_prob: float = bounded(0.0, 0, 1)
    """The probability that a training utterance is reverberated. With this or any condition below, its features
    are computed from audio."""
    music_prob: float = bounded(0.0, 0, 1)
    """The probability of background music."""
    babble_prob: float = bounded(0.0, 0, 1)
    """The probability of babble, made from other training utterances."""
    noise_prob: float = bounded(0.0, 0, 1)
    """The probability of synthetic coloured noise. An utterance gets at most one of music, babble and this noise."""
    background_snr: tuple[float, ...] = (5.0, 25.0)
    """The lowest and the highest signal-to-noise ratio for music, babble and coloured noise, in decibels."""
    telephone_prob: float = bounded(0.0, 0, 1)
    """The probability of a telephone's band-pass filter and codec."""
    codec_prob: float = bounded(0.0, 0, 1)
    """The probability of MP3 or Vorbis compression. An utterance gets at most one of this and the telephone."""

    def __post_init__(self) -> None:
        _check_snr_range("background_snr", self.background_snr, "5,25")
        for group in self.groups:
            if round(sum(group.values()), 9) > 1:
                keys = " and ".join(f"{name}_prob" for name in group)
                raise AsrkitError(f"{keys} add up to more than 1, and exclude each other. Lower them.")
        if self.rooms_dir and not self.room_prob:
            raise AsrkitError("rooms_dir has no effect while room_prob is 0. Give --room-prob, such as 0.3.")
        if self.music_dir and not self.music_prob:
            raise AsrkitError(
                "music_dir has no effect while music_prob is 0. Give --music-prob, such as 0.1."
            )

    @property
    def groups(self) -> list[dict[str, float]]:
        """The probability of each condition, in the order of application. Those of a group exclude each other."""
        return [
            {"room": self.room_prob},
            {"music": self.music_prob, "babble": self.babble_prob, "noise": self.noise_prob},
            {"telephone": self.telephone_prob, "codec": self.codec_prob},
        ]

    @property
    def enabled(self) -> bool:
        return any(any(group.values()) for group in self.groups)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        problem = "is missing."
    except UnreadableAudio as fault:
        problem = str(fault)
    else:
        return
    raise AsrkitError(
        f"{path}: the file {problem} Replace or remove it, and if it is from --musan-dir, run prepare.sh again."
    )


def _measure_files(paths: Sequence[Path]) -> dict[Path, float]:
    """Return the duration in seconds of each file that has samples."""
    durations = {}
    for path in paths:
        with _reading(path):
            if seconds := estimate_seconds(path):
                durations[path] = seconds
    return durations


def find_noise(folder: Path, flag: str = "--musan-dir") -> dict[Path, float]:
    """Return the audio files anywhere under `folder`, which `flag` names, with their durations in seconds."""
    paths = [
        path for path in folder.rglob("[!.]*") if path.suffix.lower() in AUDIO_ENDINGS and not path.is_dir()
    ]
    durations = _measure_files(sorted(paths))
    if not durations:
        raise AsrkitError(f"{folder} holds no audio files. Correct {flag}.")
    return durations


class NoiseRecordings:
    """Files of noise or music. A file is drawn in proportion to its duration, so every second is equally likely."""

    def __init__(self, durations: dict[Path, float]) -> None:
        self._files = list(durations.items())
        self._ends = np.cumsum(list(durations.values()))

    def draw(self, length: int, rate: int, rng: np.random.Generator) -> np.ndarray:
        """Return `length` samples at `rate` from a random place in a file, or all of a shorter file."""
        path, seconds = self._files[np.searchsorted(self._ends, rng.random() * self._ends[-1])]
        start = rng.random() * max(0, seconds - length / rate)
        with _reading(path):
            channels = read_span(path, start, length / rate, rate)
        return channels[:, 0] if channels.shape[1] == 1 else channels.mean(1)


@functools.lru_cache(maxsize=256)
def read_rir(path: Path, rate: int) -> np.ndarray:
    """Return the RIR in a file's first channel, [samples] at `rate`, from the direct sound on."""
    with _reading(path):
        rir = read_span(path, 0, estimate_seconds(path), rate)[:, 0]
    level = np.abs(rir)
    if not 0 < level.max(initial=0) < np.inf:
        raise AsrkitError(f"{path}: the room response is silent or not finite. Replace or remove it.")
    onset = int(np.argmax(level >= _RIR_ONSET * level.max()))
    return rir[onset : onset + round(_LONGEST_RIR_SECONDS * rate)].copy()


def _power(samples: np.ndarray) -> float:
    return float(samples @ samples) / len(samples)


def mix(speech: np.ndarray, noise: np.ndarray, snr: float) -> np.ndarray:
    """Return `speech` plus `noise`, repeated as needed, at `snr` decibels. If either is silent, return `speech`."""
    noise = noise[: len(speech)] if len(noise) >= len(speech) else np.resize(noise, len(speech))
    noise_power = _power(noise)
    if noise_power < _SILENT_POWER:
        return speech
    gain = (_power(speech) / noise_power / 10 ** (snr / 10)) ** 0.5
    return speech + np.float32(gain) * noise


class AudioAugmenter:
    """Draws and applies conditions. The result depends only on the audio and the random generator."""

    def __init__(
        self,
        sources: RecordedSources,
        voices: Sequence[Utterance],
        background_snr: Sequence[float],
        groups: Sequence[dict[str, float]] = (),
    ) -> None:
        """Babble is made from `voices`, which must have their audio. `groups` is as `ConditionConfig.groups`."""
        self._voices = voices
        self._decoded_voices: dict[tuple[int, int], np.ndarray] = {}
        self._groups = list(groups)
        self._fixed_condition = ""
        self._snr_ranges = dict.fromkeys(BACKGROUNDS, background_snr)
        self._rirs = list(find_noise(sources.rooms_dir, "--rooms-dir")) if sources.rooms_dir else []
        self._recordings: dict[str, NoiseRecordings] = {}
        if sources.music_dir:
            self._recordings["music"] = NoiseRecordings(find_noise(sources.music_dir, "--music-dir"))

    def add_musan(self, paths: Sequence[Path], config: NoiseConfig) -> None:
        """Add the recorded noise in `paths` as a background that is drawn independently of the others."""
        self._recordings["musan"] = NoiseRecordings(_measure_files(paths))
        self._snr_ranges["musan"] = config.snr_range
        self._groups.insert(-1, {"musan": config.musan_prob})  # before the channel

    def with_only(self, condition: str) -> AudioAugmenter:
        """Return an augmenter for testing, which applies `condition` to every utterance, seeded by its id."""
        augmenter = copy.copy(self)
        augmenter._fixed_condition = condition
        return augmenter

    def draw(
        self, utterance_id: str, rng: np.random.Generator | None
    ) -> tuple[list[str], np.random.Generator] | None:
        """Return an utterance's conditions and the generator to apply them with, or None if it gets no condition."""
        if self._fixed_condition:
            return [self._fixed_condition], np.random.default_rng(zlib.crc32(utterance_id.encode()))
        if rng is None:
            return None
        conditions = []
        for group in self._groups:
            index = int(np.searchsorted(np.cumsum(list(group.values())), rng.random(), side="right"))
            conditions += list(group)[index : index + 1]
        return (conditions, rng) if conditions else None

    def apply(
        self,
        samples: np.ndarray,
        rate: int,
        utterance_id: str,
        conditions: Sequence[str],
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return [samples] after each of the `conditions` in turn. The length stays the same."""
        for condition in conditions:
            if condition == "room":
                samples = reverberate(samples, self._draw_rir(rate, rng))
            elif condition == "telephone":
                samples = apply_telephone(samples, rate, rng)
            elif condition == "codec":
                samples = apply_codec(samples, rate, rng)
            else:
                background = self._draw_background(condition, len(samples), rate, utterance_id, rng)
                lowest, highest = self._snr_ranges[condition]
                samples = mix(samples, background, rng.uniform(lowest, highest))
        return samples

    def _draw_rir(self, rate: int, rng: np.random.Generator) -> np.ndarray:
        if self._rirs:
            return read_rir(self._rirs[rng.integers(len(self._rirs))], rate)
        return simulate_rir(rate, rng)

    def _draw_background(
        self, name: str, length: int, rate: int, utterance_id: str, rng: np.random.Generator
    ) -> np.ndarray:
        if name in self._recordings:
            return self._recordings[name].draw(length, rate, rng)
        if name == "babble":
            return self._draw_babble(length, rate, utterance_id, rng)
        if name == "music":
            return synthesize_music(length, rate, rng)
        if name == "noise":
            return synthesize_noise(length, rate, rng)
        return rng.standard_normal(length, np.float32)

    def _draw_babble(self, length: int, rate: int, utterance_id: str, rng: np.random.Generator) -> np.ndarray:
        babble = np.zeros(min(length, LONGEST_SECONDS * rate), np.float32)
        pool = min(len(self._voices), _BABBLE_POOL)
        count = rng.integers(_BABBLE_VOICES[0], _BABBLE_VOICES[1] + 1)
        for index in (rng.integers(pool, size=count) * len(self._voices) // pool).tolist():
            if self._voices[index].id != utterance_id:
                voice = self._read_voice(index, rate)
                babble += np.resize(np.roll(voice, rng.integers(len(voice))), len(babble))
        return babble

    def _read_voice(self, index: int, rate: int) -> np.ndarray:
        """Return the start of a voice at unit variance. Each is decoded once."""
        if (index, rate) not in self._decoded_voices:
            voice = resample(*self._voices[index].load_audio(), rate)[: LONGEST_SECONDS * rate]
            self._decoded_voices[index, rate] = voice / max(float(voice.std()), 1e-6)
        return self._decoded_voices[index, rate]


def make_augmenter(
    conditions: ConditionConfig, noise: NoiseConfig, noise_paths: Sequence[str], voices: Sequence[Utterance]
) -> AudioAugmenter | None:
    """Return the augmenter that a run's settings ask for, or None if they turn every condition off."""
    if not (conditions.enabled or noise_paths):
        return None
    augmenter = AudioAugmenter(conditions, voices, conditions.background_snr, conditions.groups)
    if noise_paths:
        augmenter.add_musan([Path(path) for path in noise_paths], noise)
    return augmenter
