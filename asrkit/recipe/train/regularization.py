"""How strongly a run is regularised: the plan's rule, and a warning when a run memorises all the same.

A model memorises when it has many parameters for its hours of speech, and passes over them many times. The rule
measures that as

    exposure = passes · √(millions of parameters / hours)

Below an exposure of 30 the regularisers cost time and gain nothing. At 80 they are all needed. docs/results.md has
the runs behind these numbers.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

_HARMLESS_EXPOSURE = 30
_FULL_EXPOSURE = 80
_LARGEST_SIZE_FACTOR = 2.5
"""Even a model that is far too large needs a dozen passes to memorise, so no shorter run is regularised."""
_PASSES_BEFORE_SPLICING = 9
"""Splicing needs the model's own alignments."""
_CONDITIONS = {"room_prob": 0.25, "music_prob": 0.08, "babble_prob": 0.06, "noise_prob": 0.14}
_FEWEST_STALLED_EPOCHS = 4
_STALLED = 0.98
_FALLING = 0.85


def choose_strength(hours: float, parameters: int, passes: float) -> float:
    """Return the strength of the regularisers, from 0 to 1. Each speed-perturbed copy counts as a pass.

    >>> choose_strength(5.3, 1_200_000, 6), choose_strength(100, 31_000_000, 60), choose_strength(5.3, 5_000_000, 90)
    (0.0, 0.1, 1.0)
    """
    exposure = passes * min(_LARGEST_SIZE_FACTOR, math.sqrt(parameters / 1e6 / hours))
    strength = (exposure - _HARMLESS_EXPOSURE) / (_FULL_EXPOSURE - _HARMLESS_EXPOSURE)
    return round(min(1.0, max(0.0, strength)), 1)


def weight_decay(strength: float) -> dict[str, Any]:
    """Return Muon's decay. Other optimisers need other values."""
    return {"weight_decay": round(0.05 + 0.15 * strength, 3)}


def masks(strength: float) -> dict[str, Any]:
    """Return the settings that act along the frequency axis of filterbank features."""
    return {"frequency_masks": 2 + round(strength), "frequency_stretch": round(0.15 * strength, 3)}


def conditions(strength: float) -> dict[str, Any]:
    return {key: round(strength * probability, 3) for key, probability in _CONDITIONS.items()}


def splicing_and_consistency(strength: float, passes_per_epoch: float) -> dict[str, Any]:
    """Return the settings that act through a CTC layer. Consistency doubles a step's time, so it comes in late."""
    return {
        "splice_prob": round(0.6 * strength, 2),
        "splice_words": 2.5,
        "splice_start_epoch": 1 + math.ceil(_PASSES_BEFORE_SPLICING / passes_per_epoch),
        "consistency_weight": 0.2 if strength > 0.5 else 0.0,
    }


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
