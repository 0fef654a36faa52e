"""Getting an utterance's features: from storage, or from its audio."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.data.batches.noise import NoiseConfig, add_noise
from asrkit.data.features import FeatureConfig, compute_features, load_audio
from asrkit.data.utterances import Utterance


@dataclass(frozen=True)
class FeatureLoader:
    features: FeatureConfig
    on_the_fly: bool = False
    """Compute features even where they are stored."""
    noise_paths: Sequence[str] = ()
    noise: NoiseConfig = field(default_factory=NoiseConfig)

    def __call__(self, utterance: Utterance, rng: np.random.Generator | None = None) -> np.ndarray:
        """Return [frames, bins]. Noise is mixed in only if there is an `rng` to draw it with."""
        if rng and not (self.noise_paths and rng.random() < self.noise.musan_prob):
            rng = None
        if utterance.storage_type and not (rng or self.on_the_fly):
            values = utterance.load_features()
            if values.shape[1:] != (self.features.size,):
                raise AsrkitError(
                    f"{utterance.storage_path}: {utterance.id} has features of size {values.shape[-1]}, but "
                    f"features/settings.json says {self.features.size}. Delete features/ and run prepare.sh again."
                )
            return values
        from lhotse import MonoCut

        cut = MonoCut.from_dict(json.loads(utterance.audio))
        samples = load_audio(cut)
        if rng:
            samples = add_noise(samples, cut.sampling_rate, self.noise_paths, self.noise, rng)
        return compute_features(samples, cut.sampling_rate, self.features)
