"""Settings that earlier releases stored, brought to today's form."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asrkit.core.textfile import read_json

_RETIRED_KEYS = ("revision", "defaults_revision", "kept_flags", "init_overrides")
"""Records that earlier releases put into YAML files and into hparams.yml. They are passed over."""

_PAPER_FORM = {"spectral_channels": 0, "rotary_positions": False, "residual_init": 1.0}
_PAPER_FORM |= {"subsampling": 4, "attention_stride": 1}
_MISSING_KEYS: dict[str, dict[str, Any]] = {
    "conformer": {**_PAPER_FORM, "norm_each_block": True},
    "transformer": {**_PAPER_FORM, "position_kernel_size": 0},
    "contextnet": {"spectral_channels": 0, "identity_shortcuts": False},
    "convnet": {"spectral_channels": 0, "context_every": 0},
    "speech run": {"target_updates": None, "pause_prob": 0.0, "feature_norm": "utterance"},
    "data folder": {"lm_keeps_held_out": True, "empty_texts": "drop"},
}
"""The values that held before these settings existed, where today's default or YAML files have another."""
_PREPARE_ALTERNATIVES = (("lm_text", "lm_arpa"), ("corpus", "corpora", "corpus_dir"))


def upgrade_model_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with which today's encoder is built as the stored one was."""
    settings = {**_MISSING_KEYS.get(str(stored.get("model_type")), {}), **stored}
    if settings.get("model_type") in ("conformer", "transformer"):
        # Release 0.2.0 stored values for these that had no effect. In a YAML file, they are still text.
        if str(settings.get("vgg_frontend")).lower() == "true" or settings.get("frontend_channels"):
            settings["spectral_channels"] = 0
        if str(settings.get("is_espnet_structure")).lower() == "true":
            settings |= {"rotary_positions": False, "norm_each_block": True}
    return settings


def upgrade_run_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a run, from hparams.yml or from a checkpoint."""
    if "origin" in stored or "optimizer" not in stored:
        return dict(stored)
    is_speech = "loss" in stored and "tokens" in stored
    settings = upgrade_model_settings(_MISSING_KEYS["speech run"] | dict(stored) if is_speech else stored)
    settings = {key: value for key, value in settings.items() if key not in _RETIRED_KEYS}
    if not settings.get("schedule"):
        settings["schedule"] = "noam" if settings["optimizer"] == "noam" else "constant"
    flags = list(stored.get("kept_flags", ()))
    if is_speech and int(stored.get("defaults_revision", 1)) == 1:
        # The recipes' YAML files have changed since 0.1.0. Like flags, its settings win over those files.
        flags = [key for key in settings if key != "num_epochs"]
    return settings | {"origin": {"flags": flags}}


def upgrade_conf(values: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """Return a YAML file's settings, and whether a folder stored them, as it does hparams.yml."""
    is_stored = isinstance(values.get("origin"), dict) or {"local_rank", "max_bad_steps"} <= values.keys()
    if is_stored:
        values = upgrade_run_settings(values)
        del values["origin"]
    return {key: value for key, value in values.items() if key not in _RETIRED_KEYS}, is_stored


def upgrade_checkpoint_settings(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint whose settings have every key that decides its model and its schedule."""
    upgraded = dict(checkpoint)
    if "settings" in checkpoint:
        upgraded["settings"] = upgrade_run_settings(checkpoint["settings"])
    if "model_settings" in checkpoint:
        upgraded["model_settings"] = upgrade_model_settings(checkpoint["model_settings"])
        if "identity" in checkpoint:
            upgraded["identity"] = upgrade_model_settings(checkpoint["identity"])
    return upgraded


def upgrade_data_settings(folder: Path) -> dict[str, Any]:
    """Return what can be told of the settings of a `data/` that has no settings.yml. A new folder has none."""
    if (folder / "prepare_flags.json").is_file():
        return _settings_from_flags(read_json(folder / "prepare_flags.json"))
    if not (folder / "corpus.json").is_file():
        return {}
    settings = dict(_MISSING_KEYS["data folder"])
    newest = max(folder.glob("lang_*/lm_source.json"), key=os.path.getmtime, default=None)
    lm = read_json(newest) if newest else {}
    if lm.get("text"):
        settings["lm_text"] = lm["text"]
    elif (
        lm.get("arpa") not in (None, read_json(folder / "corpus.json").get("lm_arpa"))
        and "base_model" not in lm
    ):
        settings["lm_arpa"] = lm["arpa"]
    return settings


def _settings_from_flags(flags: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Each flag has its `value` or its `paths`, and under `conf` what the YAML file said of it and its alternatives."""
    settings = {}
    conf_values: dict[str, Any] = {}
    for key, flag in flags.items():
        settings[key] = flag["value"] if "value" in flag else ",".join(flag["paths"])
        keys = next((keys for keys in _PREPARE_ALTERNATIVES if key in keys), [key])
        conf_values |= {each: value for each, value in zip(keys, flag["conf"]) if value is not None}
    conf = settings.pop("conf", None)
    return settings | {"origin": {"conf": conf, "conf_values": conf_values, "flags": list(settings)}}
