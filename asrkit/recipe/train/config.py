"""All settings of an acoustic model's train.py, and the values that are chosen for those that are unset."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from asrkit.core.errors import AsrkitError
from asrkit.core.resuming import STORED_DEPTH
from asrkit.core.settings import Given, all_settings, bounded
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FeatureConfig
from asrkit.data.speed_copies import passes_per_epoch
from asrkit.inference.locating import locate_model
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.models.acoustic import ModelConfig
from asrkit.recipe.train.regularization import TrainingData, plan_regularization
from asrkit.recipe.train.speech_config import SpeechConfig
from asrkit.training import RunConfig

_FINE_TUNING_LR = 1e-4
_PRETRAINED_OUTPUT_FACTOR = 50
_STREAMING_PAUSE_PROB = 0.15
_TARGET_UPDATES = 20_000
_TARGET_HOURS = 300
"""For longer epochs the updates grow with the hours to the power ⅔, which gives 90,000 for all of LibriSpeech."""
_OF_THE_MACHINE = {"batch_shapes", "cuda_graphs", "compile", "fsa_backend", "device_features"}
_WIDE_HOURS = 900
_WIDE = {"attention_dim": 512, "nhead": 8}


@dataclass(frozen=True)
class TrainConfig(RunConfig):
    """Train an acoustic model. Run it with torchrun or with python; the same command continues the run.

    The values in brackets are those that the rest of the command line gives. The size of the data may change some,
    as --dry-run shows. Choose a --model-type or a --loss to see its settings.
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

    def planned(self, given: Mapping[str, Given], may_read_data: bool) -> dict[str, Any]:
        """Return the values that suit the data, streaming and fine-tuning. The run stores them, and so keeps them.

        The data is read only for a value that is not in `given`, so a resumed run reads none.
        """
        speech = self.speech
        chosen = super().planned(given, may_read_data)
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

        describe_data = functools.cache(lambda: self._describe_data(may_read_data))

        def epoch_hours() -> float:
            return data.epoch_hours if (data := describe_data()) else 0.0

        if "target_updates" not in given and not (speech.batching.max_duration or speech.batching.batch_size):
            updates = _TARGET_UPDATES * max(1.0, epoch_hours() / _TARGET_HOURS) ** (2 / 3)
            chosen["target_updates"] = int(round(updates, -3))
        if speech.size_by_hours and speech.model.model_type in ("conformer", "transformer"):
            may_be_wide = (
                "attention_dim" not in given or speech.model.encoder.attention_dim == _WIDE["attention_dim"]
            )
            if may_be_wide and _WIDE.keys() - given.keys() and epoch_hours() >= _WIDE_HOURS:
                chosen |= _WIDE
        return chosen | plan_regularization(speech, self.trainer, given.keys(), describe_data)

    def _plan_fine_tuning(self, initial: Path) -> dict[str, Any]:
        chosen: dict[str, Any] = {}
        if self.trainer.optimization.base_rate is None:
            chosen |= {"optimizer": "adamw", "learning_rate": _FINE_TUNING_LR}
        location = locate_model(initial)
        if location and location.kind == "huggingface" and self.speech.tokens != PRETRAINED:
            chosen["output_lr_factor"] = _PRETRAINED_OUTPUT_FACTOR
        return chosen

    def _describe_data(self, may_read_data: bool) -> TrainingData | None:
        """Return None if the data may not be read, or is not prepared, which the task reports."""
        if self.hours:
            passes = passes_per_epoch(self.hours_get_copies)
            return TrainingData(self.hours * passes, passes, FeatureConfig())
        if may_read_data:
            with suppress(AsrkitError):
                return TrainingData.read(DataDir(self.speech.data_dir))
        return None


def _model_overrides(given: Mapping[str, Given]) -> tuple[str, ...]:
    """Return the model settings that the user means to apply to the `--init-from` model.

    Those are the flags, and the keys of a YAML file without a `model_type`. A file with one describes its own encoder.
    """
    keys = {setting.field.name for setting in all_settings(ModelConfig)} - {"streaming", "left_context_ms"}
    encoder_depth = min(given["model_type"].depth, STORED_DEPTH) if "model_type" in given else STORED_DEPTH
    return tuple(key for key, each in given.items() if key in keys and each.depth < max(1, encoder_depth))
