"""Exports, checkpoints and decoding results of earlier releases, brought to today's form."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from asrkit.core.fingerprint import fingerprint
from asrkit.core.outputs import RECORD, OutputFolder
from asrkit.core.textfile import read_json
from asrkit.core.upgrade_audio import upgrade_feature_settings

_UNRECORDED_RESULTS = re.compile(r"settings\.json|(ref|hyp|errors|summary|report|audio|lattices|conditions)-")
_UNRECORDED_EXPORT_FILES = re.compile(
    r"rescoring/(lm\.json|(key|suffix|log_prob|backoff)\.npy)|"
    r"sherpa-onnx/((streaming-)?(model|encoder|decoder|joiner)(\.int8)?\.onnx|"
    r"HLG\.fst|words\.txt|tokens\.txt|settings\.json|transcribe\.py)|"
    r"(?!rescoring/|sherpa-onnx/).*"
)
"""export.json lists an export's subfolders, but not the files in them."""


def upgrade_export(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of an export.json in format 3."""
    if stored["format_version"] >= 3:
        return dict(stored)
    rescoring = stored.get("rescoring") or {}
    description = {
        "token_set": None,
        "chunk_multiple": 0,
        "audio": None,
        "scorers": ["lattice-ngram"] if rescoring else [],  # release 0.1.0 had this one scorer
        "num_paths": 100,
        "prefix_beam": 0,
        "calibration": None,
        "files": ["model.pt"],
        **stored,
    }
    is_transducer = "internal_lm_scale" in stored["scales"]
    return description | {
        "features": upgrade_feature_settings(stored["features"]),
        "scales": {**stored["scales"], **rescoring, "phrase_scale": stored.get("phrase_scale", 0.6)},
        "head_search": "transducer" if is_transducer else "ctc",
        "search_weights": "joiner.npz" if is_transducer else None,
    }


def upgrade_speech_checkpoint(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a speech model's checkpoint with the entries that describe its head.

    Earlier releases did not write those entries, so they are worked out from the weights' names.
    """
    weights = stored["model"]
    head: dict[str, Any] = {"search": "ctc", "head_settings": {}}
    if "loss.transducer.embed.weight" in weights:
        predictor_dim = weights["loss.transducer.embed.weight"].shape[1]
        joiner_dim = weights["loss.transducer.output.weight"].shape[1]
        settings = {"loss": "transducer", "predictor_dim": predictor_dim, "joiner_dim": joiner_dim}
        head = {"search": "transducer", "head_settings": settings}
    elif "loss.p_logits" in weights:
        head["head_settings"] = {"learn_p": True}
    features = upgrade_feature_settings(stored["feature_settings"])
    return {"own_features": False, "default_method": "1best", **head, **stored, "feature_settings": features}


def unrecorded_export_files(folder: Path) -> Callable[[Path], bool]:
    """Return a test for whether a file in `folder` belongs to an export from before `.asrkit-files` existed."""
    listed = []
    if (folder / "export.json").is_file() and not (folder / RECORD).exists():
        description = read_json(folder / "export.json")
        if isinstance(description, dict) and "format_version" in description:
            listed = ["export.json", *description.get("files", ())]

    def belongs(path: Path) -> bool:
        name = path.relative_to(folder)
        return name.parts[0] in listed and _UNRECORDED_EXPORT_FILES.fullmatch(name.as_posix()) is not None

    return belongs


def upgrade_decoding_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of a settings.json of decode.py. Release 0.1.0 wrote no "version"."""
    return {**stored, "version": stored.get("version") or fingerprint(stored)}


def record_decoding_results(folder: Path) -> None:
    """Record as asrkit's own the results that decode.py wrote into `folder` before `.asrkit-files` existed."""
    if (folder / RECORD).exists() or not (folder / "settings.json").is_file():
        return
    settings = read_json(folder / "settings.json")
    if isinstance(settings, dict) and "method" in settings:
        OutputFolder(folder).record(
            *(path for path in folder.iterdir() if _UNRECORDED_RESULTS.match(path.name))
        )
