"""Choosing a new recipe's settings from its corpus and this machine's device."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import torch

from asrkit.core.settings import flatten
from asrkit.data.checking.inventory import Inventory
from asrkit.data.checking.survey import commonest, quantile
from asrkit.data.features import FRAME_SHIFT, FeatureConfig
from asrkit.recipe.train.adapting import Origin

_MOST_MMI_TOKENS = 600
"""The denominator's time grows with the square of the tokens."""
_BPE_HOURS, _CONFORMER_HOURS, _PERTURBED_HOURS, _STORED_HOURS = 20, 30, 50, 200


class Choice(NamedTuple):
    key: str
    value: Any
    reason: str = ""


class Facts(NamedTuple):
    hours: float
    """Of training speech."""
    letters: int
    """Distinct characters."""
    pace: float
    """Letters and spaces a second, in fast utterances."""
    rate: int
    sharded: bool
    gpu: bool

    @classmethod
    def of(cls, inventory: Inventory) -> Facts:
        letters = {letter for each in inventory.utterances("split = 'train'") for letter in each.words}
        return cls(
            inventory.value("SELECT TOTAL(duration) FROM utterances WHERE split = 'train'") / 3600,
            len(letters),
            quantile(inventory, "pace", 0.98),
            commonest(inventory, "rate"),
            bool(inventory.recording(next(inventory.utterances()).recording).audio.size),
            torch.cuda.is_available(),
        )


def choose_tokens(facts: Facts, lexicon: Path | None) -> Choice:
    if lexicon:
        return Choice("tokens", "phone", "there is a lexicon")
    if facts.letters > 250:
        return Choice("tokens", "char", f"the text has {facts.letters:,} characters")
    if facts.hours < _BPE_HOURS:
        return Choice("tokens", "char", f"BPE pays from about {_BPE_HOURS} hours")
    return Choice("tokens", "bpe_500", f"there are over {_BPE_HOURS} hours")


def preparing(facts: Facts, origin: Origin | None) -> list[Choice]:
    waveform = origin is not None and origin.features.feature_type == "waveform"
    if origin:
        changed = flatten(origin.features).items() - flatten(FeatureConfig()).items()
        choices = [Choice(key, value, "as the initial model takes it") for key, value in sorted(changed)]
    elif facts.rate <= 8000:
        choices = [Choice("sampling_rate", 8000, "telephone speech"), Choice("num_mel_bins", 64)]
    else:
        choices = []
    perturb = facts.hours < _PERTURBED_HOURS and not waveform
    choices += [
        Choice(
            "speed_perturb", perturb, f"it pays with under {_PERTURBED_HOURS} hours, from scratch" * perturb
        )
    ]
    if facts.sharded or waveform:
        choices += [Choice("feature_storage", "none", "training reads the audio where it lies")]
    elif facts.hours > _STORED_HOURS:
        choices += [Choice("feature_storage", "lilcom", "a third of the size")]
    return choices


def _model(facts: Facts, tokens: str) -> list[Choice]:
    """Every token needs a frame, and a doubled letter three."""
    frames = facts.pace * (1.25 if tokens in ("char", "phone") else 0.6)
    subsampling = next((each for each in (4, 3) if each * FRAME_SHIFT * frames <= 1), 2)
    size = f"{facts.hours:.2g} hours on a {'GPU' if facts.gpu else 'CPU'}" if facts.hours < 10 else ""
    size = size or f"{facts.hours:,.0f} hours on a {'GPU' if facts.gpu else 'CPU'}"
    if facts.gpu and facts.hours >= _CONFORMER_HOURS and subsampling == 4:
        width, heads = (256, 4) if facts.hours < 500 else (512, 8)
        values = {
            "attention_dim": width,
            "nhead": heads,
            "feedforward_dim": 4 * width,
            "num_encoder_layers": 12,
        }
        return [Choice("model_type", "conformer", size), *(Choice(*pair) for pair in values.items())]
    width = 128 if facts.hours < 2 else 256 if facts.gpu or facts.hours >= _BPE_HOURS else 160
    if tokens in ("char", "phone"):
        subsampling = min(subsampling, 3)  # such short tokens gain from it, even where 4 would hold them
    return [
        Choice("model_type", "convnet", size),
        Choice("spectral_channels", 32),
        Choice("width", width),
        Choice("num_encoder_layers", 8 if width < 256 else 12),
        Choice("feedforward_dim", 2 * width),
        Choice("kernel_size", 5 if subsampling > 2 else 7),
        Choice("context_every", 3),
        Choice("subsampling", subsampling, f"fast utterances have {facts.pace:.0f} letters a second"),
    ]


def _loss(facts: Facts, tokens: str, fresh_tokens: bool) -> list[Choice]:
    if tokens == "char" and facts.letters > _MOST_MMI_TOKENS:
        return [Choice("loss", "ctc", f"LF-MMI is slow with over {_MOST_MMI_TOKENS} tokens")]
    return [Choice("loss", "mmi"), Choice("ctc_weight", 0.5), Choice("ctc_warmup_steps", 200 * fresh_tokens)]


def _epochs(facts: Facts, at_one_hour: float, fewest: int) -> Choice:
    """Less speech needs more passes, but the time still grows with the hours."""
    epochs = at_one_hour * (2 if facts.gpu else 1) / max(facts.hours, 0.02) ** 0.25
    return Choice("num_epochs", max(fewest, round(epochs)), "more are better, and take longer")


def _batches(facts: Facts, on_cpu: float) -> list[Choice]:
    return [
        Choice("max_duration", None, "seconds in a rank's batch: as many as its GPU holds")
        if facts.gpu
        else Choice("max_duration", on_cpu, "seconds in a rank's batch"),
        Choice("fewest_batches", 60, "in an epoch; with more ranks, each one's batch shrinks to keep to it"),
        Choice("warm_share", 0.03, "of the run, however many updates that has"),
        Choice("schedule", "linear"),
    ]


def _augmentation(facts: Facts, origin: Origin | None) -> list[Choice]:
    if origin and origin.features.feature_type == "mfcc":
        return [Choice("frequency_mask_bins", 2), Choice("time_mask_frames", 20)]
    if facts.hours >= _PERTURBED_HOURS:
        return [Choice("time_warp_frames", 80, "with the default masks, this is SpecAugment")]
    values = {"frequency_stretch": 0.12, "spectral_drift": 1.0, "frequency_mask_bins": 18}
    values |= {"time_masks_per_second": 2, "time_mask_frames": 10}
    return [
        Choice("time_stretch", 0.15, "little speech needs much augmentation"),
        *(Choice(*p) for p in values.items()),
    ]


def training(facts: Facts, tokens: str, origin: Origin | None) -> list[list[Choice]]:
    """Return paragraphs of choices."""
    if origin and origin.model.model_type == "huggingface":
        frozen = [] if facts.gpu else ["feature_projection", "pos_conv_embed", "layer_norm", "layers.0-3"]
        model = [
            Choice("model_type", "huggingface"),
            Choice("freeze", frozen, "" if facts.gpu else "to spare a CPU"),
        ]
        rates = [Choice("optimizer", "adamw"), Choice("learning_rate", 1e-4), Choice("output_lr_factor", 50)]
        return [
            model,
            _loss(facts, tokens, True),
            [*rates, *_batches(facts, 10), _epochs(facts, 8 if facts.gpu else 1, 1)],
        ]
    rates = [
        Choice("optimizer", "muon"),
        Choice("learning_rate", 0.002 if origin or facts.hours >= _CONFORMER_HOURS else 0.008),
        Choice("weight_decay", 0.1),
        *_batches(facts, 60 if facts.hours < 2 else 100),
        _epochs(facts, 8, 4) if origin else _epochs(facts, 22, 20 if facts.gpu else 10),
    ]
    model = [] if origin else _model(facts, tokens)
    return [
        model,
        _loss(facts, tokens, origin is None or origin.token_set != tokens),
        rates,
        _augmentation(facts, origin),
    ]
