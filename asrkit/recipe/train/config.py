"""The settings of an acoustic model's train.py, and the values that are chosen from the data where they are unset."""

from __future__ import annotations

import functools
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from asrkit.core.chunk_sizes import LONGEST_CHUNK_MS
from asrkit.core.errors import AsrkitError
from asrkit.core.resuming import STORED_DEPTH
from asrkit.core.settings import Given, all_settings, bounded
from asrkit.data.augmentation.conditions import ConditionConfig, NoiseConfig
from asrkit.data.augmentation.pauses import PauseConfig
from asrkit.data.augmentation.spec_augment import AugmentConfig
from asrkit.data.batching import BatchConfig
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FRAME_SHIFT, FeatureConfig
from asrkit.data.speed_copies import SPEEDS, original_id
from asrkit.data.utterances import Utterance
from asrkit.inference.locating import locate_model
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.models.acoustic import ModelConfig
from asrkit.models.heads.attention_decoder import DecoderConfig
from asrkit.models.heads.registry import HeadConfig
from asrkit.recipe.prepare.config import check_token_set
from asrkit.recipe.train import regularization
from asrkit.recipe.train.acceleration import AccelerationConfig
from asrkit.recipe.train.adapting import AdaptConfig
from asrkit.recipe.train.alignment_model import AlignmentConfig
from asrkit.recipe.train.mixing import MixConfig
from asrkit.recipe.train.splicing import SpliceConfig
from asrkit.recipe.train.training_model import ConsistencyConfig
from asrkit.training import RunConfig

_FINE_TUNING_LR = 1e-4
_PRETRAINED_OUTPUT_FACTOR = 50
_STREAMING_PAUSE_PROB = 0.15
_TARGET_UPDATES = 20_000
_TARGET_HOURS = 300
"""For longer epochs the updates grow with the hours to the power ⅔, which gives 90,000 for all of LibriSpeech."""
_OF_THE_MACHINE = {"batch_shapes", "cuda_graphs", "compile", "fsa_backend", "device_features"}
_SAMPLED_UTTERANCES = 20
_WIDE_HOURS = 900
_WIDE = {"attention_dim": 512, "nhead": 8}


@dataclass(frozen=True)
class SpeechConfig:
    """The settings of the data, the model and the loss. The string under a nested part titles its group in --help."""

    data_dir: Path = Path("data")
    """The folder that prepare.sh made."""
    tokens: str = "phone"
    """The token set, which prepare.sh must have made: phone, char, bpe_N or pretrained."""
    on_the_fly_feats: bool = False
    """Compute features from the audio even where prepare.sh has stored them."""
    device_features: bool | None = None
    """When fbank or MFCC features are computed from audio, mix the noise, compute the features and augment them on
    the training device, not in the loader's workers. If unset, it is on for a GPU and off for a CPU."""
    valid_wer: bool = True
    """Also decode the validation set after each epoch, and report its WER and CER."""
    torchscript: bool = False
    """Train the acoustic model as TorchScript."""
    torchscript_epoch: int | None = bounded(None, 1)
    """From this epoch on, also save the acoustic model as epoch-N-script.pt, for torch.jit.load."""
    size_by_hours: bool = False
    """If an epoch has 900 hours or more, speed-perturbed copies included, give a new Conformer or Transformer
    attention_dim 512 and nhead 8, unless you set another attention_dim."""
    regularization: float | None = bounded(None, 0, 1)
    """The strength, from 0 to 1, at which the plan sets weight decay, frequency masks, splicing, consistency, rooms and
    noise, except those that you set. If unset, it follows from the hours, the parameters and the epochs."""
    acceleration: AccelerationConfig = field(default_factory=AccelerationConfig)
    """Speed and memory."""
    model: ModelConfig = field(default_factory=ModelConfig)
    """Model."""
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    """Loss."""
    objective: HeadConfig = field(default_factory=HeadConfig)
    """Loss."""
    alignment: AlignmentConfig = field(default_factory=AlignmentConfig)
    """Loss."""
    batching: BatchConfig = field(default_factory=BatchConfig)
    """Batches."""
    augmentation: AugmentConfig = field(default_factory=AugmentConfig)
    """Augmentation."""
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    """Augmentation."""
    pauses: PauseConfig = field(default_factory=PauseConfig)
    """Augmentation."""
    conditions: ConditionConfig = field(default_factory=ConditionConfig)
    """Augmentation."""
    adaptation: AdaptConfig = field(default_factory=AdaptConfig)
    """Starting from another model."""
    splicing: SpliceConfig = field(default_factory=SpliceConfig)
    """Augmentation."""
    consistency: ConsistencyConfig = field(default_factory=ConsistencyConfig)
    """Loss."""
    train_chunks_ms: tuple[int, ...] = bounded((160, 320, 320, 640, 0), 0, LONGEST_CHUNK_MS)
    """Each batch draws one of these chunk sizes, in milliseconds. 0 is the whole utterance."""
    mix: MixConfig = field(default_factory=MixConfig)
    """Batches."""

    def __post_init__(self) -> None:
        check_token_set(self.tokens)
        if self.model.streaming and not self.train_chunks_ms:
            raise AsrkitError("streaming needs train_chunks_ms, such as 320,640,0.")
        if self.torchscript:
            for name in ("compile", "cuda_graphs", "gradient_checkpointing"):
                if getattr(self.acceleration, name):
                    raise AsrkitError(f"torchscript and {name} cannot be combined. Keep one.")


def epoch_hours(hours: float, speed_perturb: bool) -> float:
    """Return the hours of an epoch over so many hours of speech, with any speed-perturbed copies."""
    return hours * sum(1 / speed for speed in (1.0, *SPEEDS)) if speed_perturb else hours


class _Corpus(NamedTuple):
    """What the plan knows of the training data."""

    epoch_hours: float
    has_speed_copies: bool
    features: FeatureConfig
    sample: Sequence[Utterance] = ()

    @classmethod
    def read(cls, data: DataDir) -> _Corpus:
        utterances = data.utterances(data.sets().train, with_audio=True)
        sample = random.Random(0).sample(utterances, min(len(utterances), _SAMPLED_UTTERANCES))
        hours = float(utterances.frames.sum()) * FRAME_SHIFT / 3600
        has_copies = any(original_id(utterance.id) != utterance.id for utterance in sample)
        return cls(hours, has_copies, data.feature_config(), sample)

    def has_audio(self) -> bool:
        """Return whether the audio can be read. data/ may have been copied without its corpus."""
        try:
            for utterance in self.sample:
                utterance.load_audio()
        except AsrkitError:
            return False
        return True


@dataclass(frozen=True)
class TrainConfig(RunConfig):
    """Train an acoustic model. Run it with torchrun or with python; the same command continues the run.

    The values in brackets are those that the rest of the command line gives. Choose a --model-type or a --loss to
    see its settings.
    """

    OF_ONE_START = RunConfig.OF_ONE_START | {"ali_model_dir", "hours", "hours_get_copies"} | _OF_THE_MACHINE
    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {
        "--dry-run": ("hours",),
        "--hours": ("hours_get_copies",),
        "--streaming": ("left_context_ms", "train_chunks_ms"),
        "--att-rate": (
            "num_decoder_layers",
            "decoder_nhead",
            "decoder_feedforward_dim",
            "decoder_dropout",
            "label_smoothing",
        ),
        "--max-duration none": ("target_updates", "min_step_duration"),
        "--batch-size none": ("target_updates", "min_step_duration"),
        "--use-pruned-intersect": ("den_beam",),
        "--use-ali-model": ("ali_model_dir", "ali_model_epoch"),
        "--enable-musan": ("musan_prob", "snr_range"),
        "--init-from": (
            *("init_language", "frozen_layers", "lora_rank", "kept_copies", "freeze_on_gpu"),
            *("encoder_lr_factor", "head_lr_factor"),
        ),
        "--splice-prob": ("splice_words", "splice_start_epoch"),
        "--consistency-weight": ("consistency_mask_share",),
    }
    HELP_GROUPS: ClassVar[dict[str, tuple[str, ...]]] = {
        "Most runs need only these": (
            *("data_dir", "exp_dir", "num_epochs", "model_type", "tokens", "loss", "max_duration"),
            *("learning_rate", "init_from", "streaming", "world_size", "dry_run"),
        )
    }

    speech: SpeechConfig = field(default_factory=SpeechConfig)
    """Data and validation."""
    hours: float | None = bounded(None, 0, 100_000, above=True)
    """Plan for this many hours of speech, in utterances as long as LibriSpeech's, and read no data."""
    hours_get_copies: bool = False
    """Add speed-perturbed copies to those hours. train.py takes the default from conf/prepare.yaml."""

    @classmethod
    def read_stored(cls, folder: Path, given: Mapping[str, Given]) -> dict[str, Any]:
        plans_for_other_data = "hours" in given and str(given["hours"].value).lower() != "none"
        return {} if plans_for_other_data else super().read_stored(folder, given)

    def planned(self, given: Mapping[str, Given]) -> dict[str, Any]:
        """Return the values that suit the data, streaming and fine-tuning. The run stores them, and so keeps them."""
        speech = self.speech
        chosen = super().planned(given)
        chosen["enable_musan"] = DataDir(speech.data_dir).noise_path.exists()
        if speech.model.streaming:
            chosen["feature_norm"] = "running"
            chosen["pause_prob"] = _STREAMING_PAUSE_PROB
        if speech.adaptation.init_from:
            chosen |= self._plan_fine_tuning(speech.adaptation.init_from)
            chosen["init_overrides"] = _model_overrides(given)
            chosen["freeze_on_gpu"] = any(
                key in given and not given[key].depth and getattr(speech.adaptation, key)
                for key in ("frozen_layers", "lora_rank")
            )
        if "target_updates" not in given and not (speech.batching.max_duration or speech.batching.batch_size):
            updates = _TARGET_UPDATES * max(1.0, self._epoch_hours / _TARGET_HOURS) ** (2 / 3)
            chosen["target_updates"] = int(round(updates, -3))
        if speech.size_by_hours and speech.model.model_type in ("conformer", "transformer"):
            may_be_wide = (
                "attention_dim" not in given or speech.model.encoder.attention_dim == _WIDE["attention_dim"]
            )
            if may_be_wide and self._epoch_hours >= _WIDE_HOURS:
                chosen |= _WIDE
        if self._corpus:
            chosen |= self._plan_regularization(self._corpus)
        return chosen

    def _choose_regularization(self, corpus: _Corpus) -> float:
        speech = self.speech
        if speech.regularization is not None:
            return speech.regularization
        if speech.adaptation.init_from or not speech.augmentation.augment or not corpus.epoch_hours:
            return 0.0
        with torch.random.fork_rng([]):
            encoder = speech.model.encoder.build(corpus.features.size)
        copies = epoch_hours(1, corpus.has_speed_copies)
        return regularization.choose_strength(
            hours=corpus.epoch_hours / copies,
            parameters=sum(weight.numel() for weight in encoder.parameters()),
            passes=copies * self.trainer.num_epochs,
        )

    def _plan_regularization(self, corpus: _Corpus) -> dict[str, Any]:
        speech = self.speech
        strength = self._choose_regularization(corpus)
        chosen: dict[str, Any] = {"regularization": strength}
        if not strength:
            return chosen
        if self.trainer.optimization.optimizer == "muon":
            chosen |= regularization.weight_decay(strength)
        if corpus.features.feature_type == "fbank":
            chosen |= regularization.masks(strength)
        if not speech.conditions.enabled and corpus.has_audio():
            chosen |= regularization.conditions(strength)
        # Shuffled phrases would mislead a head that learns which words follow which.
        can_splice = speech.objective.loss in ("mmi", "ctc") and not speech.decoder.att_rate
        if can_splice and not speech.adaptation.init_from:
            copies = epoch_hours(1, corpus.has_speed_copies)
            chosen |= regularization.splicing_and_consistency(strength, copies)
        return chosen

    def _plan_fine_tuning(self, initial: Path) -> dict[str, Any]:
        chosen: dict[str, Any] = {}
        if self.trainer.optimization.base_rate is None:
            chosen |= {"optimizer": "adamw", "learning_rate": _FINE_TUNING_LR}
        location = locate_model(initial)
        if location and location.kind == "huggingface" and self.speech.tokens != PRETRAINED:
            chosen["output_lr_factor"] = _PRETRAINED_OUTPUT_FACTOR
        return chosen

    @functools.cached_property
    def _corpus(self) -> _Corpus | None:
        """None if the data is not prepared, which the task reports."""
        if self.hours:
            hours = epoch_hours(self.hours, self.hours_get_copies)
            return _Corpus(hours, self.hours_get_copies, FeatureConfig())
        with suppress(AsrkitError):
            return _Corpus.read(DataDir(self.speech.data_dir))
        return None

    @property
    def _epoch_hours(self) -> float:
        return self._corpus.epoch_hours if self._corpus else 0.0


def _model_overrides(given: Mapping[str, Given]) -> tuple[str, ...]:
    """Return the model settings that the user means to apply to the `--init-from` model.

    Those are the flags, and the keys of a YAML file without a `model_type`. A file with one describes its own encoder.
    """
    keys = {setting.field.name for setting in all_settings(ModelConfig)} - {"streaming", "left_context_ms"}
    encoder_depth = min(given["model_type"].depth, STORED_DEPTH) if "model_type" in given else STORED_DEPTH
    return tuple(key for key, each in given.items() if key in keys and each.depth < max(1, encoder_depth))
