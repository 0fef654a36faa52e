"""Keeping the results of different settings apart.

The folder that is named after the model and the method holds the latest results. Earlier ones of other settings
lie beside it, with a fingerprint after that name. At every moment, a `settings.json` describes the files around it.
"""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_json
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.locking import locked_folder
from asrkit.core.textfile import read_json
from asrkit.inference.prepared.tuned_scales import TUNED

_SETTINGS = "settings.json"
_WAIT_SECONDS = 600
_log = logging.getLogger(__name__)


def _stored_settings(folder: Path) -> Mapping[str, Any] | None:
    if not (folder / _SETTINGS).is_file():
        return None
    settings = read_json(folder / _SETTINGS)
    if not isinstance(settings, dict):
        raise AsrkitError(f"{folder / _SETTINGS} was not written by decode.py. Move the folder away.")
    return settings


def _side_folder(folder: Path, settings: Mapping[str, Any]) -> Path:
    version = settings.get("version") or fingerprint(settings)  # the first release wrote none
    return folder.with_name(f"{folder.name}-{fingerprint(version)[:8]}")


def _move_results(source: Path, target: Path, settings: Mapping[str, Any]) -> None:
    write_json(target / _SETTINGS, settings)
    for path in source.iterdir():
        if path.name in (_SETTINGS, TUNED) or path.name.startswith("."):
            continue
        if (target / path.name).is_dir():
            shutil.rmtree(target / path.name)
        os.replace(path, target / path.name)
    (source / _SETTINGS).unlink(missing_ok=True)


@contextmanager
def results_folder(folder: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """Hold `folder` for writing results of `settings`, whose "version" tells them from others."""
    with locked_folder(folder.parent, "--exp-dir", wait_seconds=_WAIT_SECONDS):
        earlier = _stored_settings(folder)
        if earlier is not None and earlier.get("version") != settings["version"]:
            side_folder = _side_folder(folder, earlier)
            _move_results(folder, side_folder, earlier)
            _log.info(f"the earlier results, of other settings, are now in {side_folder}")
        own_side_folder = _side_folder(folder, settings)
        if own_side_folder.is_dir():
            _move_results(own_side_folder, folder, settings)
            shutil.rmtree(own_side_folder)
        write_json(folder / _SETTINGS, settings)
        yield
