"""How strongly a run is regularised: the plan's rule, and a warning when a run memorises all the same.

A model memorises when it has many parameters for its hours of speech, and passes over them many times. The rule
measures that as

    exposure = passes · √(millions of parameters / hours)

Below an exposure of 30 the regularisers cost time and gain nothing. At 80 they are all needed. docs/defaults.md has
the runs behind these numbers.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch

from asrkit.core.errors import AsrkitError
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FRAME_SHIFT, FeatureConfig
from asrkit.data.speed_copies import original_id, passes_per_epoch
from asrkit.data.utterances import Utterance
from asrkit.recipe.train.speech_config import SpeechConfig
from asrkit.training.config import TrainerConfig

_HARMLESS_EXPOSURE = 30
_FULL_EXPOSURE = 80
_LARGEST_SIZE_FACTOR = 2.5
"""Even a model that is far too large needs a dozen passes to memorise, so no shorter run is regularised."""
_PASSES_BEFORE_SPLICING = 9
"""Splicing needs the model's own alignments."""
_CONDITIONS = {"room_prob": 0.25, "music_prob": 0.08, "babble_prob": 0.06, "noise_prob": 0.14}
_PLANNED_KEYS = {
    *("regularization", "weight_decay", "frequency_masks", "frequency_stretch", *_CONDITIONS),
    *("splice_prob", "splice_words", "splice_start_epoch", "consistency_weight"),
}
_SAMPLED_UTTERANCES = 20
_FEWEST_STALLED_EPOCHS = 4
_STALLED = 0.98
_FALLING = 0.85


class TrainingData(NamedTuple):
    """What the plan knows of the training sets."""

    epoch_hours: float
    passes_per_epoch: float
    features: FeatureConfig
    sample: Sequence[Utterance] = ()

    @classmethod
    def read(cls, data: DataDir) -> TrainingData:
        utterances = data.utterances(data.sets().train, with_audio=True)
        sample = random.Random(0).sample(utterances, min(len(utterances), _SAMPLED_UTTERANCES))
        hours = float(utterances.frames.sum()) * FRAME_SHIFT / 3600
        has_copies = any(original_id(utterance.id) != utterance.id for utterance in sample)
        return cls(hours, passes_per_epoch(has_copies), data.feature_config(), sample)

    def has_audio(self) -> bool:
        """Return whether the audio can be read. data/ may have been copied without its corpus."""
        try:
            for utterance in self.sample:
                utterance.load_audio()
        except AsrkitError:
            return False
        return True


def choose_strength(hours: float, parameters: int, passes: float) -> float:
    """Return the strength of the regularisers, from 0 to 1. Each speed-perturbed copy counts as a pass.

    >>> choose_strength(5.3, 1_200_000, 6), choose_strength(100, 31_000_000, 60), choose_strength(5.3, 5_000_000, 90)
    (0.0, 0.1, 1.0)
    """
    exposure = passes * min(_LARGEST_SIZE_FACTOR, math.sqrt(parameters / 1e6 / hours))
    strength = (exposure - _HARMLESS_EXPOSURE) / (_FULL_EXPOSURE - _HARMLESS_EXPOSURE)
    return round(min(1.0, max(0.0, strength)), 1)


def plan_regularization(
    speech: SpeechConfig,
    trainer: TrainerConfig,
    given: Set[str],
    describe_data: Callable[[], TrainingData | None],
) -> dict[str, Any]:
    """Return the strength and the regularisers' settings. `describe_data` is slow, and is called only if needed."""
    strength = speech.regularization
    if strength is None and (speech.adaptation.init_from or not speech.augmentation.augment):
        strength = 0.0
    if strength == 0:
        return {"regularization": 0.0}
    if given >= _PLANNED_KEYS or not (data := describe_data()) or not data.epoch_hours:
        return {}
    if strength is None:
        with torch.random.fork_rng([]):
            encoder = speech.model.encoder.build(data.features.size)
        parameters = sum(weight.numel() for weight in encoder.parameters())
        hours = data.epoch_hours / data.passes_per_epoch
        strength = choose_strength(hours, parameters, data.passes_per_epoch * trainer.num_epochs)

    chosen: dict[str, Any] = {"regularization": strength}
    if not strength:
        return chosen
    if trainer.optimization.optimizer == "muon":  # other optimisers need other values
        chosen["weight_decay"] = round(0.05 + 0.15 * strength, 3)
    if data.features.feature_type == "fbank":
        chosen["frequency_masks"] = 2 + round(strength)
        chosen["frequency_stretch"] = round(0.15 * strength, 3)
    if not speech.conditions.enabled and data.has_audio():
        chosen |= {key: round(strength * probability, 3) for key, probability in _CONDITIONS.items()}
    # Shuffled phrases would mislead a head that learns which words follow which.
    can_splice = speech.objective.loss in ("mmi", "ctc") and not speech.decoder.att_rate
    if can_splice and not speech.adaptation.init_from:
        chosen["splice_prob"] = round(0.6 * strength, 2)
        chosen["splice_words"] = 2.5
        chosen["splice_start_epoch"] = 1 + math.ceil(_PASSES_BEFORE_SPLICING / data.passes_per_epoch)
        chosen["consistency_weight"] = 0.2 if strength > 0.5 else 0.0  # it doubles a step's time
    return chosen


def _has_stalled(epochs: Sequence[Mapping[str, float]]) -> bool:
    """Return whether, over the last third of `epochs`, only the training loss has fallen."""
    recent = max(_FEWEST_STALLED_EPOCHS, len(epochs) // 3)
    before, after = epochs[:-recent], epochs[-recent:]
    if not before:
        return False
    valid_before, valid_after = (min(epoch["valid_loss"] for epoch in part) for part in (before, after))
    is_falling = after[-1]["train_loss"] < _FALLING * before[-1]["train_loss"]
    return is_falling and valid_after > _STALLED * valid_before


def describe_memorizing(epochs: Sequence[Mapping[str, float]], strength: float) -> str:
    """Return a warning if the last of `epochs`, the `epoch-N-info` files in order, is the first to show memorising."""
    stalled = (count for count in range(1, len(epochs) + 1) if _has_stalled(epochs[:count]))
    if next(stalled, None) != len(epochs):
        return ""
    best = min(epochs, key=lambda epoch: epoch["valid_loss"])
    remedies = "more speech, a smaller model or fewer epochs"
    if strength < 1:
        remedies = f"--regularization 1, or with {remedies}"
    return (
        f"the model is memorising: its training loss still falls, and its validation loss has stopped at "
        f"{best['valid_loss']:.3f}. Train again in another --exp-dir with {remedies}."
    )
