"""What train.py chooses where the flags and the YAML files are silent.

The settings classes keep the defaults of revision 1, with which stored settings are read. The present defaults
are laid over those for a new run, and a run of an older revision goes on with the settings that it had.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from asrkit.core.checkpoint import peek_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import Given, as_path, read_yaml_settings
from asrkit.data.batches.augmentation import AugmentConfig
from asrkit.data.batches.batching import BatchConfig
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.speed_copies import SPEEDS
from asrkit.inference.loading.locating import locate_model
from asrkit.models.acoustic import MODEL_TYPES
from asrkit.models.heads.attention_decoder import DecoderConfig
from asrkit.training.config import OF_ONE_START
from asrkit.training.experiment import Experiment
from asrkit.training.optim.config import OptimizerConfig

REVISION = 2
_PLACE = "train.py's defaults"
_OF_ONE_START = {*OF_ONE_START, "data_dir", "ali_model_dir", "hours", "hours_get_copies", "kept_flags"}
_OF_ONE_START |= {"batch_shapes", "cuda_graphs", "compile", "fsa_backend", "device_features"}
"""These depend on the machine or on where the folders lie, so a later start does not take them over."""
_FINE_TUNING_RATE = 1e-4
_PRETRAINED_OUTPUT_FACTOR = 50
_TARGET_UPDATES = 20_000
_TARGET_HOURS = 300
"""Of an epoch. Beyond them the updates grow with the hours to the power ⅔, which gives 90,000 for all LibriSpeech."""
_STREAMING_PAUSE_PROB = 0.15
_WIDE_HOURS = 900
_WIDE = {"attention_dim": 512, "nhead": 8}


def _word(given: Mapping[str, Given], key: str) -> str:
    """Return a key's value in lower case, or "" if it is unset."""
    word = str(given[key].value).lower() if key in given else ""
    return "" if word in ("none", "null") else word


def _is_true(given: Mapping[str, Given], key: str) -> bool:
    return _word(given, key) in ("true", "yes", "on", "1")


def _optimizer_defaults(given: Mapping[str, Given]) -> dict[str, Any]:
    """Return Muon on a linear schedule, or what suits the optimiser, the schedule and the initial model if given."""
    optimizer = _word(given, "optimizer")
    schedule = _word(given, "schedule")
    if schedule == "noam" or (not schedule and optimizer == "noam"):
        return {}
    defaults: dict[str, Any] = {"schedule": "linear", "warm_step": None}
    fine_tunes = _word(given, "init_from") and "base_rate" not in given
    if not optimizer:
        optimizer = defaults["optimizer"] = "adamw" if fine_tunes else "muon"
        if fine_tunes:
            defaults["learning_rate"] = _FINE_TUNING_RATE
    if optimizer == "muon":
        defaults["learning_rate"] = None
        defaults["weight_decay"] = 0.05
    return defaults


def _present_defaults(given: Mapping[str, Given]) -> dict[str, Any]:
    defaults = _optimizer_defaults(given)
    defaults["defaults_revision"] = REVISION
    if _word(given, "loss") in ("", "mmi"):
        defaults["ctc_warmup_steps"] = None
        defaults["ctc_weight"] = 0.2
    if _is_true(given, "streaming"):
        defaults["feature_norm"] = "running"
        if _word(given, "model_type") in ("", "conformer"):
            defaults["rotary_positions"] = True
    return defaults


def epoch_hours(hours: float, speed_perturb: bool) -> float:
    """Return the hours of so much speech together with its speed copies."""
    return hours * sum(1 / speed for speed in (1.0, *SPEEDS)) if speed_perturb else hours


def _corpus_hours(given: Mapping[str, Given], data: DataDir) -> float:
    """Return the hours of the training sets, or 0 where they are too few to change a default, or not prepared."""
    if _word(given, "hours"):
        with suppress(ValueError):  # the flag's own check reports it
            return epoch_hours(float(_word(given, "hours")), _is_true(given, "hours_get_copies"))
    with suppress(AsrkitError):  # the task reports it
        if data.is_large(data.sets().train):
            return float(data.utterances(data.sets().train).frames.sum()) * FRAME_SHIFT / 3600
    return 0.0


def _starting_defaults(given: Mapping[str, Given], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that are chosen when a run begins, from its data and its initial model. It keeps them."""
    data = DataDir((as_path(given["data_dir"]) if "data_dir" in given else None) or Path("data"))
    hours = 0.0 if stored else _corpus_hours(given, data)
    defaults: dict[str, Any] = {"enable_musan": data.noise_path.exists()}
    if "max_duration" not in given and "batch_size" not in given:
        updates = _TARGET_UPDATES * max(1.0, min(hours, 1e6) / _TARGET_HOURS) ** (2 / 3)
        defaults["target_updates"] = int(round(updates, -3))
    if _is_true(given, "streaming") and not _word(given, "teacher"):
        defaults["pause_prob"] = 0.0 if stored else _STREAMING_PAUSE_PROB
    initial = as_path(given["init_from"]) if "init_from" in given else None
    if initial and (location := locate_model(initial)) and location.kind == "huggingface":
        defaults["output_lr_factor"] = _PRETRAINED_OUTPUT_FACTOR
        if "base_rate" not in given:
            defaults["learning_rate"] = _FINE_TUNING_RATE
    kept = list(defaults)
    attends = _word(given, "model_type") in ("", "conformer", "transformer")
    if _is_true(given, "size_by_hours") and attends and not _WIDE.keys() & given.keys():
        defaults |= _WIDE if hours >= _WIDE_HOURS else {}
        kept += _WIDE
    return defaults | {key: stored[key] for key in kept if stored.get(key) is not None}


def _earlier_flags(given: Mapping[str, Given], stored: Mapping[str, Any]) -> dict[str, Given]:
    """Return the flags of a run's earlier starts that this one does not name. They still hold."""
    is_another_run = any(_word(given, key) not in ("", stored.get(key)) for key in ("model_type", "loss"))
    if is_another_run or _word(given, "start_epoch") == "1":
        return {}
    keys = [key for key in stored.get("kept_flags", ()) if key in stored]
    # The last release chose these two from other flags.
    if stored.get("optimizer") == "noam" or stored.get("schedule") == "one_cycle":
        keys += [key for key in ("optimizer", "schedule") if key not in given and stored.get(key)]
    return {key: Given(stored[key], "the run's earlier flags") for key in keys if key not in _flags(given)}


def _flags(given: Mapping[str, Given]) -> list[str]:
    return [key for key, each in given.items() if each.depth == 0]


def _front_end(given: Mapping[str, Given], stored: Mapping[str, Any]) -> dict[str, Given]:
    """Return `spectral_channels` as it takes effect: the papers' front ends replace the spectral one."""
    if "spectral_channels" in given and (
        _is_true(given, "vgg_frontend") or _word(given, "frontend_channels")
    ):
        return {"spectral_channels": Given(stored.get("spectral_channels", 0), _PLACE)}
    return {}


def _init_overrides(given: Mapping[str, Given]) -> dict[str, Given]:
    """Return the record of which model keys were meant for the `--init-from` model, whatever its encoder.

    Those are the flags, and the keys of a YAML file that does not itself choose an encoder.
    """
    if not _word(given, "init_from"):
        return {}
    encoder_keys = {field.name for part in MODEL_TYPES.values() for field in dataclasses.fields(part)}
    chosen_at = given["model_type"].depth if "model_type" in given else math.inf
    keys = [
        key
        for key, each in given.items()
        if key in (*encoder_keys, "model_type", "feature_norm")
        and (each.depth == 0 or each.depth < chosen_at)
    ]
    return {"init_overrides": Given(keys, _PLACE)}


def _stored_settings(given: Mapping[str, Given]) -> dict[str, Any]:
    """Return the settings of the run that this command continues, or nothing if it starts one."""
    if _word(given, "hours"):  # it plans for other data
        return {}
    start = as_path(given["from_checkpoint"]) if "from_checkpoint" in given else None
    if start is not None and start.is_file():
        return peek_checkpoint(start)["settings"]
    folder = as_path(given["exp_dir"]) if "exp_dir" in given else Path("exp")
    if folder is None or not Experiment(folder).has_checkpoint():
        return {}
    if (folder / "hparams.yml").is_file():
        return {key: each.value for key, each in read_yaml_settings(folder / "hparams.yml").items()}
    newest = Experiment(folder).newest()
    return peek_checkpoint(newest)["settings"] if newest else {}


def _revised_keys(*model_types: str) -> set[str]:
    """Return the keys to which a revision may give other values: the model, the batches and the schedule."""
    parts: list[type] = [OptimizerConfig, BatchConfig, AugmentConfig, DecoderConfig]
    parts += [MODEL_TYPES[name] for name in model_types if name in MODEL_TYPES]
    keys = {field.name for part in parts for field in dataclasses.fields(part)}
    return (keys | {"ctc_weight", "ctc_warmup_steps"}) - {"amp", "augment"}


def with_defaults(given: Mapping[str, Given]) -> dict[str, Given]:
    """Return `given` with the defaults of a new run, or with the settings of the older run that it continues."""
    stored = _stored_settings(given)
    revision = int(stored.get("defaults_revision", 1)) if stored else REVISION
    if revision >= REVISION:
        given = {**given, **_earlier_flags(given, stored)}
        chosen = _present_defaults(given) | _starting_defaults(given, stored)
        defaults = {key: Given(value, _PLACE) for key, value in chosen.items()}
        kept_flags = sorted(set(_flags(given)) - _OF_ONE_START)
        records = _front_end(given, stored) | {"kept_flags": Given(kept_flags, _PLACE)}
        return defaults | _init_overrides(given) | dict(given) | records
    model_type = _word(given, "model_type") or "conformer"
    revised = _revised_keys(model_type)
    # Another encoder's keys would hide the message that this is not the same run.
    kept = revised if model_type == stored.get("model_type") else _revised_keys()
    as_begun = {key: Given(value, "the run's settings") for key, value in stored.items() if key in kept}
    still_given = {
        key: each for key, each in given.items() if key not in revised or each.revision <= revision
    }
    return as_begun | still_given | {"defaults_revision": Given(revision, _PLACE)}
