"""Reading prepared utterances back, without the weight of lhotse's cut objects."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines


class Utterance(NamedTuple):
    id: str
    speaker: str
    text: str
    frames: int
    storage_type: str
    storage_path: str
    storage_key: str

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


def read_utterances(cuts_path: Path, folder: Path) -> list[Utterance]:
    """Read a set's cuts. Its features are sought in `folder`, wherever that was when they were written."""
    moved: dict[str, str] = {}
    utterances = []
    for cut in read_manifest(cuts_path):
        features, (supervision,) = cut["features"], cut["supervisions"]
        stored, kind = features["storage_path"], features["storage_type"]
        if stored not in moved:
            moved[stored] = str(
                folder.joinpath(*PurePath(stored).parts[-1 if kind == "numpy_files" else -2 :])
            )
        speaker, text = supervision.get("speaker", ""), supervision.get("text", "")
        utterances.append(
            Utterance(
                cut["id"], speaker, text, features["num_frames"], kind, moved[stored], features["storage_key"]
            )
        )
    return utterances
