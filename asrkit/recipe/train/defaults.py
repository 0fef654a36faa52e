"""What train.py chooses where the flags and the YAML files are silent.

The settings classes keep the defaults of revision 1, with which stored settings are read. The present defaults
are laid over those for a new run, and a run of an older revision goes on with the settings that it had.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asrkit.core.checkpoint import peek_checkpoint
from asrkit.core.settings import Given, as_path, read_yaml_settings
from asrkit.data.batches.augmentation import AugmentConfig
from asrkit.data.batches.batching import BatchConfig
from asrkit.models.acoustic import MODEL_TYPES
from asrkit.models.heads.attention_decoder import DecoderConfig
from asrkit.training.experiment import Experiment
from asrkit.training.optim.config import OptimizerConfig

REVISION = 2
_PLACE = "train.py's defaults"
_ONE_CYCLE_KEYS = ("max_lr", "pct_start", "div_factor", "final_div_factor")
_TARGET_UPDATES = 20_000


def _word(given: Mapping[str, Given], key: str) -> str:
    """Return a key's value in lower case, or "" if it is unset."""
    word = str(given[key].value).lower() if key in given else ""
    return "" if word in ("none", "null") else word


def _optimizer_defaults(given: Mapping[str, Given]) -> dict[str, Any]:
    """Return Muon on a linear schedule, less whatever would rob a given key of its meaning."""
    optimizer = _word(given, "optimizer")
    schedule = _word(given, "schedule")
    on_noam = schedule == "noam" or (not schedule and (optimizer == "noam" or "lr_factor" in given))
    if on_noam:
        return {}
    one_cycle = any(key in given for key in _ONE_CYCLE_KEYS)
    defaults: dict[str, Any] = {"schedule": "one_cycle" if one_cycle else "linear", "warm_step": None}
    if not optimizer and "momentum" not in given:
        gently = _word(given, "init_from") and "base_rate" not in given
        optimizer = "adamw" if gently else "muon"
        defaults["optimizer"] = optimizer
        if gently:
            defaults["learning_rate"] = 1e-4
    if optimizer == "muon":
        defaults["learning_rate"] = None
        defaults["weight_decay"] = 0.05
    return defaults


def _present_defaults(given: Mapping[str, Given]) -> dict[str, Any]:
    defaults = _optimizer_defaults(given)
    defaults["defaults_revision"] = REVISION
    if "max_duration" not in given and "batch_size" not in given:
        defaults["target_updates"] = _TARGET_UPDATES
    if _word(given, "loss") in ("", "mmi"):
        defaults["ctc_warmup_steps"] = None
        defaults["ctc_weight"] = 0.2
    if _word(given, "streaming") in ("true", "yes", "on", "1"):
        defaults["feature_norm"] = "running"
        if _word(given, "model_type") in ("", "conformer"):
            defaults["rotary_positions"] = True
    return defaults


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
        defaults = {key: Given(value, _PLACE) for key, value in _present_defaults(given).items()}
        return defaults | _init_overrides(given) | dict(given)
    model_type = _word(given, "model_type") or "conformer"
    revised = _revised_keys(model_type)
    # Another encoder's keys would hide the message that this is not the same run.
    kept = revised if model_type == stored.get("model_type") else _revised_keys()
    as_begun = {key: Given(value, "the run's settings") for key, value in stored.items() if key in kept}
    still_given = {
        key: each for key, each in given.items() if key not in revised or each.revision <= revision
    }
    return as_begun | still_given | {"defaults_revision": Given(revision, _PLACE)}
