"""Which conditions an utterance meets, and putting it through them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.batches.noise import find_noise, mix, random_stretch
from asrkit.data.conditions.backgrounds import coloured_noise, made_up_music
from asrkit.data.conditions.channels import through_codec, through_telephone
from asrkit.data.conditions.rooms import read_room, reverberate, simulate_room
from asrkit.data.features import resample
from asrkit.data.utterances import Utterance

BACKGROUNDS = ("music", "babble", "noise", "white noise")
CONDITIONS = ("room", *BACKGROUNDS, "telephone", "codec")
_BABBLE_VOICES = (3, 6)


@dataclass(frozen=True)
class RecordedSources:
    rooms_dir: Path | None = None
    """A folder of room responses, as audio files. Without one, rooms are simulated."""
    music_dir: Path | None = None
    """A folder of music. Without one, music is made up."""


@dataclass(frozen=True)
class ConditionConfig(RecordedSources):
    room_prob: float = bounded(0.0, 0, 1)
    """The share of training utterances that are heard in a room. Those that meet any condition are computed
    from their audio."""
    music_prob: float = bounded(0.0, 0, 1)
    """The share with music behind them."""
    babble_prob: float = bounded(0.0, 0, 1)
    """The share with several other training utterances behind them."""
    noise_prob: float = bounded(0.0, 0, 1)
    """The share with noise of a random colour behind them. No utterance gets two of these three."""
    background_snr: tuple[float, ...] = (5.0, 25.0)
    """The lowest and the highest ratio of speech to music, babble or noise, in decibels."""
    telephone_prob: float = bounded(0.0, 0, 1)
    """The share that pass through a telephone's band and codec."""
    codec_prob: float = bounded(0.0, 0, 1)
    """The share that pass through MP3 or Vorbis instead."""

    def __post_init__(self) -> None:
        snr = self.background_snr
        if len(snr) != 2 or not -100 <= snr[0] <= snr[1] <= 100:
            raise AsrkitError(
                "background_snr must be two numbers of decibels, the lower first, such as 5,25."
            )
        for shares in self.choices:
            if round(sum(shares.values()), 9) > 1:
                keys = " and ".join(f"{name}_prob" for name in shares)
                raise AsrkitError(f"{keys} add up to more than 1, and exclude each other. Lower them.")
        if self.rooms_dir and not self.room_prob:
            raise AsrkitError("rooms_dir has no effect while room_prob is 0. Give --room-prob, such as 0.3.")
        if self.music_dir and not self.music_prob:
            raise AsrkitError(
                "music_dir has no effect while music_prob is 0. Give --music-prob, such as 0.1."
            )

    @property
    def choices(self) -> list[dict[str, float]]:
        """Groups of conditions with their shares. An utterance meets at most one of each group."""
        return [
            {"room": self.room_prob},
            {"music": self.music_prob, "babble": self.babble_prob, "noise": self.noise_prob},
            {"telephone": self.telephone_prob, "codec": self.codec_prob},
        ]

    @property
    def enabled(self) -> bool:
        return any(share for shares in self.choices for share in shares.values())

    def draw(self, rng: np.random.Generator) -> list[str]:
        """Return the conditions of one utterance."""
        names = []
        for shares in self.choices:
            index = int(np.searchsorted(np.cumsum(list(shares.values())), rng.random(), side="right"))
            names += list(shares)[index : index + 1]
        return names


class ConditionSimulator:
    """The sources of the conditions. What they do to an utterance is a function of the generator alone."""

    def __init__(
        self, sources: RecordedSources, snr_range: Sequence[float], voices: Sequence[Utterance]
    ) -> None:
        """`voices`, which must have their audio, are what babble is made of."""
        self._rooms = find_noise(sources.rooms_dir, "--rooms-dir") if sources.rooms_dir else []
        self._music = find_noise(sources.music_dir, "--music-dir") if sources.music_dir else []
        self._snr_range = snr_range
        self._voices = voices

    def at_microphone(
        self, samples: np.ndarray, rate: int, names: Collection[str], own_id: str, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `samples`, of the utterance `own_id`, with the room and the background among `names`."""
        if "room" in names:
            samples = reverberate(samples, self._room(rate, rng))
        for name in BACKGROUNDS:
            if name in names:
                background = self._background(name, len(samples), rate, own_id, rng)
                lowest, highest = self._snr_range
                samples = mix(samples, background, rng.uniform(lowest, highest))
        return samples

    @staticmethod
    def transmitted(
        samples: np.ndarray, rate: int, names: Collection[str], rng: np.random.Generator
    ) -> np.ndarray:
        """Return `samples` after the channel among `names`."""
        if "telephone" in names:
            return through_telephone(samples, rate, rng)
        if "codec" in names:
            return through_codec(samples, rate, rng)
        return samples

    def _room(self, rate: int, rng: np.random.Generator) -> np.ndarray:
        if self._rooms:
            return read_room(self._rooms[rng.integers(len(self._rooms))], rate)
        return simulate_room(rate, rng)

    def _background(
        self, name: str, length: int, rate: int, own_id: str, rng: np.random.Generator
    ) -> np.ndarray:
        if name == "babble":
            return self._babble(length, rate, own_id, rng)
        if name == "noise":
            return coloured_noise(length, rate, rng)
        if name == "white noise":
            return rng.standard_normal(length, np.float32)
        if self._music:
            return random_stretch(self._music[rng.integers(len(self._music))], length, rate, rng)
        return made_up_music(length, rate, rng)

    def _babble(self, length: int, rate: int, own_id: str, rng: np.random.Generator) -> np.ndarray:
        babble = np.zeros(length, np.float32)
        count = rng.integers(_BABBLE_VOICES[0], _BABBLE_VOICES[1] + 1)
        for index in rng.integers(len(self._voices), size=count).tolist():
            other = self._voices[index]
            if other.id != own_id:
                voice, its_rate = other.load_audio()
                voice = resample(voice, its_rate, rate)
                voice = np.resize(np.roll(voice, rng.integers(len(voice))), length)
                babble += voice / max(float(voice.std()), 1e-6)
        return babble
