"""What a model's name stands for. Every command asks here."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Literal, NamedTuple

from asrkit.core.exp_folder import ExpFolder
from asrkit.inference.loading.exported import DESCRIPTION


class ModelLocation(NamedTuple):
    kind: Literal["export", "run", "checkpoint", "huggingface"]
    path: Path
    name: str
    """The path, or the name on the hub."""


def _hub_name(model: str | Path, path: Path) -> str | None:
    """Return OWNER/NAME, unless `model` looks like a mistyped file.

    Settings make a path absolute, so of a `Path` the last two parts are the name.
    """
    name = "/".join(path.parts[-2:]) if isinstance(model, Path) else model
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and path.suffix != ".pt" and not path.parent.exists():
        return name
    return None


def locate_model(model: str | Path) -> ModelLocation | None:
    """Return what `model` is, or None if it is nothing that asrkit can open."""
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
