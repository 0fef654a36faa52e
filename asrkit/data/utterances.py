"""Reading prepared utterances back, without the weight of lhotse's cut objects."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines
from asrkit.data.features import FRAME_SHIFT

_PLAIN_NPY = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '<f4', 'fortran_order': False, 'shape': \((\d+), (\d+)\), \} *\n",
    re.DOTALL,
)


def _read_matrix(path: str) -> np.ndarray:
    """`np.load` takes several times as long to parse a header as to read a short utterance."""
    stored = np.fromfile(path, np.uint8)
    if header := _PLAIN_NPY.match(stored[:256].tobytes()):
        return stored[header.end() :].view("<f4").reshape(int(header[1]), int(header[2]))
    return np.load(path, allow_pickle=False)


class Utterance(NamedTuple):
    id: str
    speaker: str
    text: str
    frames: int
    storage_type: str
    """Empty if the features are not stored."""
    storage_path: str
    storage_key: str
    audio: str = ""
    """The cut as lhotse's JSON, kept only where its audio will be needed."""

    def load_features(self) -> np.ndarray:
        try:
            if self.storage_type == "numpy_files":
                return _read_matrix(f"{self.storage_path}/{self.storage_key}")
            from lhotse import LilcomChunkyReader

            return LilcomChunkyReader(self.storage_path).read(self.storage_key)
        except (OSError, ValueError, EOFError):
            raise AsrkitError(
                f"{self.storage_path}: the features of {self.id} are missing or damaged. "
                "Delete the set's folder under features/ and run prepare.sh again."
            ) from None


def read_manifest(path: Path) -> Iterator[dict[str, Any]]:
    for number, line in read_lines(path):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise AsrkitError(
                f"{path}:{number}: {error.msg}. Delete the file and run prepare.sh again."
            ) from None


def with_copy_in(conversions: Path, recording: dict[str, Any], owner: dict[str, Any]) -> dict[str, Any]:
    """Return the recording of a cut or supervision, with a converted copy sought where `conversions` now is."""
    if not (name := (owner.get("custom") or {}).get("copy")):
        return recording
    return recording | {"sources": [recording["sources"][0] | {"source": str(conversions / name)}]}


def read_utterances(
    cuts_path: Path, folder: Path, conversions: Path, with_audio: bool
) -> Iterator[Utterance]:
    """Read a set's cuts. Its features are sought in `folder`, wherever that was when they were written."""

    @functools.cache
    def moved(stored: str, kind: str) -> str:
        return str(folder.joinpath(*PurePath(stored).parts[-1 if kind == "numpy_files" else -2 :]))

    for cut in read_manifest(cuts_path):
        features, (supervision,) = cut.pop("features", None), cut.pop("supervisions")
        if features:
            kind = features["storage_type"]
            stored = (
                features["num_frames"],
                kind,
                moved(features["storage_path"], kind),
                features["storage_key"],
            )
        else:
            stored = (max(1, int(cut["duration"] / FRAME_SHIFT + 0.5)), "", "", "")
        cut["recording"] = with_copy_in(conversions, cut["recording"], cut)
        audio = json.dumps(cut) if with_audio or not features else ""
        yield Utterance(
            cut["id"], supervision.get("speaker", ""), supervision.get("text", ""), *stored, audio
        )
