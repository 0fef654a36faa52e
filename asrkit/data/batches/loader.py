"""Getting an utterance's features: from storage, or from its audio."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.data.batches.noise import NoiseFiles, mix
from asrkit.data.conditions.simulator import ConditionConfig, ConditionSimulator
from asrkit.data.device.waveforms import Waveform, can_compute
from asrkit.data.features import FeatureConfig, compute_features, resample
from asrkit.data.utterances import Utterance


@dataclass(frozen=True)
class FeatureLoader:
    features: FeatureConfig
    on_the_fly: bool = False
    """Compute features even where they are stored."""
    noise: NoiseFiles | None = None
    on_device: bool = False
    """Have `read` leave features to the device, where that can compute them."""
    scenes: ConditionSimulator | None = None
    conditions: ConditionConfig = field(default_factory=ConditionConfig)
    """How often training draws each of the scenes' conditions."""
    fixed_condition: str = ""
    """One that every utterance meets, in a form that its id decides. It is for testing."""

    def __call__(self, utterance: Utterance, rng: np.random.Generator | None = None) -> np.ndarray:
        """Return [frames, bins]. Noise and conditions are drawn only if there is an `rng` to draw them with."""
        found = self._stored_or_sound(utterance, rng)
        return self._computed(found) if isinstance(found, Waveform) else found

    def read(self, utterance: Utterance, rng: np.random.Generator | None = None) -> np.ndarray | Waveform:
        """Return the same as a call, or the sound from which the device is to compute that."""
        if self.on_device and can_compute(self.features):
            return self._stored_or_sound(utterance, rng)
        return self(utterance, rng)

    def _stored_or_sound(
        self, utterance: Utterance, rng: np.random.Generator | None
    ) -> np.ndarray | Waveform:
        if self.fixed_condition:
            own_rng = np.random.default_rng(zlib.crc32(utterance.id.encode()))
            return self._sound_in_scene(utterance, [self.fixed_condition], False, own_rng)
        if rng is not None:
            with_noise = self.noise is not None and rng.random() < self.noise.config.musan_prob
            names = self.conditions.draw(rng) if self.scenes else []
            if names:
                return self._sound_in_scene(utterance, names, with_noise, rng)
            if with_noise:
                return self._sound(utterance, rng)
        if self.on_the_fly or not utterance.storage_type:
            return self._sound(utterance, None)
        values = utterance.load_features()
        if values.shape[1:] != (self.features.size,):
            raise AsrkitError(
                f"{utterance.storage_path}: {utterance.id} has features of size {values.shape[-1]}, but "
                f"features/settings.json says {self.features.size}. Delete features/ and run prepare.sh again."
            )
        return values

    def _sound(self, utterance: Utterance, noise_rng: np.random.Generator | None) -> Waveform:
        samples, rate = utterance.load_audio()
        noise = None
        if self.noise and noise_rng is not None:
            noise = self.noise.draw(len(samples), rate, noise_rng)
        if rate == self.features.sampling_rate:
            return Waveform(samples, noise)
        # Noise is mixed at the recording's own rate, so it cannot wait for the device.
        if noise is not None:
            samples = mix(samples, *noise)
        return Waveform(resample(samples, rate, self.features.sampling_rate), None)

    def _sound_in_scene(
        self, utterance: Utterance, names: Sequence[str], with_noise: bool, rng: np.random.Generator
    ) -> Waveform:
        assert self.scenes is not None
        rate = self.features.sampling_rate
        samples = resample(*utterance.load_audio(), rate)
        samples = self.scenes.at_microphone(samples, rate, names, utterance.id, rng)
        if self.noise and with_noise:
            samples = mix(samples, *self.noise.draw(len(samples), rate, rng))
        return Waveform(self.scenes.transmitted(samples, rate, names, rng), None)

    def _computed(self, sound: Waveform) -> np.ndarray:
        samples = sound.samples if sound.noise is None else mix(sound.samples, *sound.noise)
        return compute_features(samples, self.features.sampling_rate, self.features)
