"""Reading prepared utterances back, without the weight of lhotse's cut objects."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines
from asrkit.data.features import FRAME_SHIFT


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
                return np.load(f"{self.storage_path}/{self.storage_key}", allow_pickle=False)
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
