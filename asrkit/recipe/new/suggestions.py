"""Choosing a new recipe's settings from its corpus and this machine's device.

The batch size, the warm-up, the learning rate and the CTC warm-up are left to the trainer's plan, which knows the
number of ranks and of updates. Only fine-tuning sets some of them.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import torch

from asrkit.core.settings import flatten, unmet_conditions
from asrkit.corpus.checking.inventory import Inventory
from asrkit.corpus.checking.report import commonest, quantile
from asrkit.data.features import FRAME_SHIFT, FeatureConfig
from asrkit.inference.model import Model
from asrkit.recipe.prepare.config import is_subword_set

_MOST_MMI_TOKENS = 600
"""The cost of LF-MMI's denominator grows with the square of the number of tokens."""
_MOST_BPE_LETTERS = 250
_MEMORISED_HOURS = 1
"""With less speech a model overfits, and needs heavy masking. With more, heavy masking makes a small model underfit."""
_SMALL_HOURS = 2
_BPE_HOURS = 20
_CONFORMER_HOURS = 30
_PERTURBED_HOURS = 50
_LARGE_HOURS = 500
_SPEEDS = 3
"""Speed perturbation gives an epoch this many copies of each utterance."""
_FEWEST_UPDATES = 60
"""The minimum number of updates in an epoch of a small corpus."""
_FRAMES_PER_LETTER = {"char": 1.25, "phone": 1.25}
"""Output frames per letter: every token needs one frame, and a doubled letter needs three."""
_BPE_FRAMES_PER_LETTER = 0.6


class Choice(NamedTuple):
    key: str
    value: Any
    reason: str = ""


class Facts(NamedTuple):
    hours: float
    """The hours of training speech."""
    letters: int
    """The number of distinct characters."""
    pace: float
    """Characters per second, at the 98th percentile of the utterances."""
    rate: int
    """The commonest sampling rate, in Hz."""
    sharded: bool
    gpu: bool

    @classmethod
    def of(cls, inventory: Inventory) -> Facts:
        letters: set[str] = set()
        for utterance in inventory.utterances("split = 'train'"):
            letters.update(utterance.words)
        seconds = inventory.value("SELECT TOTAL(duration) FROM utterances WHERE split = 'train'")
        return cls(
            hours=seconds / 3600,
            letters=len(letters),
            pace=quantile(inventory, "pace", 0.98),
            rate=commonest(inventory, "rate"),
            sharded=any(recording.audio.size for recording in inventory.recordings()),
            gpu=torch.cuda.is_available(),
        )


def choose_tokens(facts: Facts, lexicon: Path | None) -> Choice:
    """Return the setting `tokens`: phones, characters or BPE."""
    if lexicon:
        return Choice("tokens", "phone", "there is a lexicon")
    if facts.letters > _MOST_BPE_LETTERS:
        return Choice("tokens", "char", f"the text has {facts.letters:,} characters")
    if facts.hours < _BPE_HOURS:
        return Choice("tokens", "char", f"BPE helps from about {_BPE_HOURS} hours")
    return Choice("tokens", "bpe_500", f"there are over {_BPE_HOURS} hours")


def choose_vocabulary(facts: Facts, tokens: str) -> list[Choice]:
    """Return the setting `open_vocabulary`, if the tokens can spell new words."""
    if not is_subword_set(tokens) or facts.letters > _MOST_BPE_LETTERS:
        return []
    return [Choice("open_vocabulary", True, "words that the LM lacks can be recognised too")]


def choose_features(facts: Facts, initial: Model | None) -> list[Choice]:
    """Return the settings of the features. `initial` is the model to fine-tune, if there is one."""
    choices = []
    if initial:
        changed = flatten(initial.features).items() - flatten(FeatureConfig()).items()
        used = [(key, value) for key, value in changed if key not in unmet_conditions(initial.features)]
        choices += [Choice(key, value, "as in the initial model") for key, value in sorted(used)]
    elif facts.rate <= 8000:
        choices += [Choice("sampling_rate", 8000, "telephone speech"), Choice("num_mel_bins", 64)]

    is_open = initial is not None and initial.network.config.is_open
    if facts.hours < _PERTURBED_HOURS and not is_open:
        reason = f"it helps when training from scratch on under {_PERTURBED_HOURS} hours"
        choices.append(Choice("speed_perturb", True, reason))
    else:
        choices.append(Choice("speed_perturb", False))

    if facts.sharded or is_open:
        choices.append(Choice("feature_storage", "none", "training computes the features from the audio"))
    return choices


def _subsampling(facts: Facts, tokens: str) -> int:
    """Return the largest subsampling factor that leaves a fast utterance enough frames for its tokens."""
    frames_per_second = facts.pace * _FRAMES_PER_LETTER.get(tokens, _BPE_FRAMES_PER_LETTER)
    for factor in (4, 3):
        if factor * FRAME_SHIFT * frames_per_second <= 1:
            return factor
    return 2


def _size_of_job(facts: Facts) -> str:
    hours = f"{facts.hours:.2g}" if facts.hours < 10 else f"{facts.hours:,.0f}"
    device = "GPU" if facts.gpu else "CPU"
    return f"{hours} hours on a {device}"


def _conformer(facts: Facts) -> list[Choice]:
    width = 256 if facts.hours < _LARGE_HOURS else 512
    return [
        Choice("model_type", "conformer", _size_of_job(facts)),
        Choice("attention_dim", width),
        Choice("nhead", width // 64),
        Choice("feedforward_dim", 4 * width),
        Choice("num_encoder_layers", 12),
    ]


def _convnet(facts: Facts, subsampling: int) -> list[Choice]:
    if facts.hours < _MEMORISED_HOURS:
        width = 128
    elif facts.gpu or facts.hours >= _BPE_HOURS:
        width = 256
    else:
        width = 160
    return [
        Choice("model_type", "convnet", _size_of_job(facts)),
        Choice("spectral_channels", 32),
        Choice("width", width),
        Choice("num_encoder_layers", 8 if width < 256 else 12),
        Choice("feedforward_dim", 2 * width),
        Choice("kernel_size", 5 if subsampling > 2 else 7),
        Choice("context_every", 3),
        Choice("subsampling", subsampling, f"fast utterances have {facts.pace:.0f} letters a second"),
    ]


def _model(facts: Facts, tokens: str) -> list[Choice]:
    subsampling = _subsampling(facts, tokens)
    if facts.gpu and facts.hours >= _CONFORMER_HOURS and subsampling == 4:
        return _conformer(facts)
    if tokens in ("char", "phone"):
        subsampling = min(subsampling, 3)  # short tokens do better at 3, even if they would fit at 4
    return _convnet(facts, subsampling)


def choose_loss(facts: Facts, tokens: str, initial: Model | None = None) -> list[Choice]:
    """Return the settings of the heads. `initial` is one of asrkit's own models, whose heads are kept."""
    kept = initial.network.head_settings if initial else {}
    choices = [Choice(key, value, "as in the initial model") for key, value in kept.items()]
    known_tokens = len(initial.tokens) if initial and initial.network.token_set == tokens else 0
    if "loss" in kept:
        return [*choices, Choice("ctc_weight", 0.2), Choice("transducer_warmup_steps", 0)]
    if (
        max(known_tokens, facts.letters if tokens == "char" else 0) > _MOST_MMI_TOKENS
        and "learn_p" not in kept
    ):
        return [Choice("loss", "ctc", f"LF-MMI is slow with over {_MOST_MMI_TOKENS} tokens"), *choices]
    choices = [Choice("loss", "mmi"), Choice("ctc_weight", 0.5), *choices]
    if known_tokens:
        choices.append(Choice("ctc_warmup_steps", 0, "the initial model knows these tokens"))
    return choices


def choose_epochs(facts: Facts, at_one_hour: float, fewest: int) -> Choice:
    """Return `num_epochs`. Less speech needs more passes, but the time still grows with the hours."""
    epochs = at_one_hour / max(facts.hours, 0.02) ** 0.25
    if facts.gpu:
        epochs *= 2
    return Choice("num_epochs", max(fewest, round(epochs)), "more epochs give a better model")


def _smallest_update(facts: Facts) -> list[Choice]:
    """Return a smaller minimum batch for a small corpus, so that an epoch has enough updates."""
    if facts.hours >= _SMALL_HOURS:
        return []
    epoch_seconds = 3600 * _SPEEDS * facts.hours
    seconds = min(60, max(5, round(epoch_seconds / _FEWEST_UPDATES)))
    reason = "seconds of speech in an update; a small corpus needs small batches"
    return [Choice("min_step_duration", seconds, reason)]


def _augmentation(facts: Facts, initial: Model | None) -> list[Choice]:
    if initial and initial.features.feature_type == "mfcc":
        return [Choice("frequency_mask_bins", 2), Choice("time_mask_frames", 20)]
    if facts.hours >= _PERTURBED_HOURS:
        return [Choice("time_warp_frames", 80, "with the default masks, this is SpecAugment")]
    voices = [Choice("frequency_stretch", 0.12, "imitates other voices"), Choice("spectral_drift", 1.0)]
    if facts.hours >= _MEMORISED_HOURS:
        return [
            *voices,
            Choice("time_stretch", 0.08),
            Choice("frequency_mask_bins", 10, "light masks, since reverberation and noise are added too"),
            Choice("time_masks_per_second", 2),
            Choice("time_mask_frames", 5),
        ]
    return [
        *voices,
        Choice("time_stretch", 0.15, "a small corpus needs strong augmentation"),
        Choice("frequency_mask_bins", 18),
        Choice("time_masks_per_second", 2),
        Choice("time_mask_frames", 10),
    ]


def choose_conditions() -> list[Choice]:
    reason = "reverberation, noise and telephone channels; decode.py --conditions measures each"
    return [
        Choice("room_prob", 0.3, reason),
        Choice("music_prob", 0.1),
        Choice("babble_prob", 0.05),
        Choice("noise_prob", 0.2),
        Choice("telephone_prob", 0.12),
        Choice("codec_prob", 0.03),
    ]


def choose_training(facts: Facts, tokens: str, initial: Model | None) -> list[list[Choice]]:
    """Return the settings of train.py, in paragraphs. `initial` is one of asrkit's own models to fine-tune, if any."""
    if initial:
        model = []
        schedule = [
            Choice("optimizer", "muon"),
            Choice("base_rate", 0.002, "lower than from scratch, to keep what the model has learnt"),
            Choice("weight_decay", 0.1),
            *_smallest_update(facts),
            choose_epochs(facts, at_one_hour=8, fewest=4),
        ]
    else:
        model = _model(facts, tokens)
        schedule = [
            *_smallest_update(facts),
            choose_epochs(facts, at_one_hour=22, fewest=20 if facts.gpu else 10),
        ]
    loss = choose_loss(facts, tokens, initial)
    return [model, loss, schedule, _augmentation(facts, initial), choose_conditions()]
