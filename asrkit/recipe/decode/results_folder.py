"""Keeping the results of different settings apart.

The folder that is named after the model and the method holds the latest results. Earlier ones of other settings
lie beside it, with a fingerprint after that name. At every moment, a `settings.json` describes the results around it.
Files of the user's stay where they are.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_json
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.locking import locked_folder
from asrkit.core.outputs import RECORD, OutputFolder
from asrkit.core.textfile import read_json

_SETTINGS = "settings.json"
_OLD_NAMES = re.compile(r"settings\.json|(ref|hyp|errors|summary|report|audio|lattices|conditions)-")
"""What the releases that kept no record wrote."""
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


def _output(folder: Path) -> OutputFolder:
    is_old = not (folder / RECORD).exists() and "method" in (_stored_settings(folder) or {})
    output = OutputFolder(folder, "--exp-dir")
    if is_old:
        output.record(*(path for path in folder.iterdir() if _OLD_NAMES.match(path.name)))
    return output


def check_results(folder: Path, names: Sequence[str]) -> None:
    """Raise if writing the files or folders of these names would lose something of the user's."""
    _output(folder).check(*(folder / name for name in (_SETTINGS, *names)))


def _move_results(source: Path, target: Path, settings: Mapping[str, Any]) -> None:
    own = _output(source)
    paths = [path for path in source.iterdir() if path.name != _SETTINGS and not path.name.startswith(".")]
    moves = {path: target / path.name for path in paths if own.owns(path)}
    with _output(target).writing(target / _SETTINGS, *moves.values()):
        write_json(target / _SETTINGS, settings)
        for path, new_path in moves.items():
            if new_path.is_dir():
                shutil.rmtree(new_path)
            os.replace(path, new_path)
    if own.owns(source / _SETTINGS):
        (source / _SETTINGS).unlink(missing_ok=True)


@contextmanager
def results_folder(folder: Path, settings: Mapping[str, Any], names: Sequence[str]) -> Iterator[None]:
    """Hold `folder` for writing `names`, as results of `settings`, whose "version" tells them from others."""
    with locked_folder(folder.parent, "--exp-dir", wait_seconds=_WAIT_SECONDS):
        check_results(folder, names)
        earlier = _stored_settings(folder)
        if earlier is not None and earlier.get("version") != settings["version"]:
            side_folder = _side_folder(folder, earlier)
            _move_results(folder, side_folder, earlier)
            _log.info(f"the earlier results, of other settings, are now in {side_folder}")
        own_side_folder = _side_folder(folder, settings)
        if own_side_folder.is_dir():
            _move_results(own_side_folder, folder, settings)
            if _output(own_side_folder).owns(own_side_folder):
                shutil.rmtree(own_side_folder)
        with _output(folder).writing(*(folder / name for name in (_SETTINGS, *names))):
            write_json(folder / _SETTINGS, settings)
            yield
