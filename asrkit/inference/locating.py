"""Finding what a model's name refers to: an export, an exp/ folder, a checkpoint or a Hugging Face model."""

from __future__ import annotations

import importlib
import logging
import re
from pathlib import Path
from typing import Literal, NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.exp_folder import ExpFolder
from asrkit.inference.downloads import fetch_config
from asrkit.inference.model_parts import FAMILIES, Network

DESCRIPTION = "export.json"
"""The file that makes a folder an export."""
_OWN_FAMILIES = {
    "parakeet_tdt": "parakeet.ParakeetNetwork",
    "parakeet_ctc": "parakeet.ParakeetNetwork",
    "whisper": "whisper.WhisperNetwork",
}
"""The model types that do not run in transformers. A family's module is imported only when it is needed."""
_log = logging.getLogger(__name__)


class OneLanguageError(AsrkitError):
    """A language was given to a model that has no choice of languages."""


class ModelLocation(NamedTuple):
    kind: Literal["export", "run", "checkpoint", "huggingface"]
    path: Path
    name: str
    """The path, or the name on the hub."""


def _hub_name(model: str | Path, path: Path) -> str | None:
    """Return OWNER/NAME, unless `model` looks like a mistyped file.

    The settings parser makes every path absolute, so the last two parts of a `Path` are taken as the name.
    """
    name = "/".join(path.parts[-2:]) if isinstance(model, Path) else model
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and path.suffix != ".pt" and not path.parent.exists():
        return name
    return None


def locate_model(model: str | Path) -> ModelLocation | None:
    """Return where `model` is, or None if it is nothing that asrkit can open."""
    path = Path(model).expanduser()
    if path.is_file():
        return ModelLocation("checkpoint", path, str(path))
    if (path / DESCRIPTION).is_file():
        return ModelLocation("export", path, str(path))
    if ExpFolder(path).has_checkpoint():
        return ModelLocation("run", path, str(path))
    if (path / "config.json").is_file():
        return ModelLocation("huggingface", path, str(path))
    name = _hub_name(model, path)
    return ModelLocation("huggingface", path, name) if name else None


def open_family(location: ModelLocation, language: str | None) -> Network:
    """Return a Hugging Face model's network, without its weights. Its config.json names the family."""
    name = location.name
    config = fetch_config(name)
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise AsrkitError(f"the config.json of {name} has no model_type. Give a Hugging Face model.")
    if config["model_type"] in FAMILIES:
        return FAMILIES[config["model_type"]](name, config, language)
    if config.get("auto_map"):  # a model may keep this after transformers has taken in its classes
        from asrkit.models.encoders.huggingface import import_transformers

        hf = import_transformers(f"To load {name}")
        if not all(hasattr(hf, each) for each in config.get("architectures") or [""]):
            raise AsrkitError(f"{name} needs code of its own, which asrkit never runs. Give another model.")
    module, cls = _OWN_FAMILIES.get(config["model_type"], "huggingface.CtcNetwork").split(".")
    return getattr(importlib.import_module(f"asrkit.inference.{module}"), cls)(name, config, language)


def choose_checkpoint(exp_dir: Path, epoch: str) -> Path:
    """Return the checkpoint that `epoch` names: a number, "best" or "last". For the last two, log which it is."""
    run = ExpFolder(exp_dir)
    wanted = epoch.lower()
    if wanted.isdecimal():
        return run.trained_epoch(int(wanted))
    if wanted not in ("best", "last"):
        raise AsrkitError(f'--epoch must be a number, best or last, not "{epoch}".')
    path = run.newest() if wanted == "last" else None
    if path is None:
        path = run.best_path if run.best_path.is_file() else run.trained_epoch(0)
    _log.info(f"taking {path}, the run's {wanted} checkpoint")
    return path
