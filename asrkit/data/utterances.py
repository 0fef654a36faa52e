"""Prepared utterances: light tuples that stand for lhotse's cuts, and load their features and audio on demand."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import checksum
from asrkit.core.textfile import read_lines
from asrkit.data.audio.cuts import AUDIO_FIELDS, audio_fields, read_cut
from asrkit.data.augmentation.splicing import Splice
from asrkit.data.feature_files import path_after_move, read_features
from asrkit.data.features import FeatureConfig, frames_in
from asrkit.data.speed_copies import SpeedChange, audio_at_speed, copy_frames, copy_id

SPEED_COPIES = "speed_copies"
"""In a cut's `custom`: the speeds of the copies that are derived from it."""
RESERVED_FIELDS = (*AUDIO_FIELDS, SPEED_COPIES)
"""All other fields of `custom` are the user's."""
MODEL_LABELLED = "model_labelled"
"""In `custom`: true if a model wrote the text. Nothing is validated, tuned or tested on such an utterance."""
_NO_FIELDS: Mapping[str, Any] = {}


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
    custom: Mapping[str, Any] = _NO_FIELDS
    """The user's own fields, as the manifest has them."""
    transcribed: bool = True
    """False if the manifest has no text. `text` is then empty, as it is where nothing is said."""
    speed_change: SpeedChange | None = None
    """For a derived speed copy: the function from the original's stored features to the copy's."""
    splice: Splice | None = None
    """A reordering of the phrases, applied when audio or features are loaded. `text` keeps the original order."""

    def load_audio(self) -> tuple[np.ndarray, int]:
        """Return [samples] and their rate."""
        samples, rate = read_cut(json.loads(self.audio))
        if self.splice is not None:
            samples = self.splice.of_samples(samples, rate)
        return samples, rate

    def load_features(self) -> np.ndarray:
        """Return [frames, size]."""
        features = self._features_in_order()
        return features if self.splice is None else self.splice.of_frames(features)

    def checksum(self) -> str:
        """Return a digest of the audio, or of the stored features if the utterance was read without its audio."""
        return checksum([self.load_audio()[0] if self.audio else self.load_features()])

    def _features_in_order(self) -> np.ndarray:
        try:
            stored = read_features(self.storage_type, self.storage_path, self.storage_key)
        except (FileNotFoundError, NotADirectoryError, ValueError, EOFError):
            raise AsrkitError(
                f"{self.storage_path}: the features of {self.id} are missing or damaged. "
                "Run prepare.sh again; if that does not mend them, first delete the set's folder under features/."
            ) from None
        if self.speed_change is None:
            return stored
        if stored.shape[1:] != (self.speed_change.config.size,) or not len(stored):
            raise AsrkitError(
                f"{self.storage_path}: the features of {self.id} are not those that features/settings.json "
                "describes. Delete features/ and run prepare.sh again."
            )
        return self.speed_change(stored, self.frames)


def read_manifest_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each line of a JSON Lines file that is not blank, with its content."""
    for number, line in read_lines(path):
        if not line.strip():
            continue
        try:
            content = json.loads(line)
        except json.JSONDecodeError as error:
            raise AsrkitError(
                f"{path}:{number}: {error.msg}. Delete the file and run prepare.sh again."
            ) from None
        yield line, content


def read_manifest(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the entries of a JSON Lines file."""
    for _, content in read_manifest_lines(path):
        yield content


def with_copy_in(conversions: Path, recording: dict[str, Any], owner: dict[str, Any]) -> dict[str, Any]:
    """Return the recording. If its cut or supervision, `owner`, names a converted copy, point it into `conversions`."""
    name = (owner.get("custom") or {}).get("copy")
    if not name:
        return recording
    source = recording["sources"][0] | {"source": str(conversions / name)}
    return recording | {"sources": [source]}


def frames_by_speed(cut: dict[str, Any]) -> dict[float, int]:
    """Return the number of frames of a cut, under speed 1, and of each copy that is derived from it."""
    features = cut.get("features")
    frames = {1.0: features["num_frames"] if features else frames_in(cut["duration"])}
    for speed in (cut.get("custom") or {}).get(SPEED_COPIES, ()):
        frames[speed] = copy_frames(cut, speed)
    return frames


@dataclass(frozen=True)
class CutReader:
    """Turns the entries of one set's cut manifest into utterances."""

    folder: Path
    """The folder of the set's features. It may have moved since the manifest was written."""
    conversions: Path
    """The folder of the converted copies of audio."""
    with_audio: bool
    config: FeatureConfig | None = None
    """The settings of the stored features. Only speed copies need them."""

    def utterance(self, cut: dict[str, Any], speed: float, frames: int) -> Utterance:
        """Return the cut itself for `speed` 1, and otherwise its copy. `frames` is from `frames_by_speed`."""
        (supervision,) = cut["supervisions"]
        features = cut.get("features")
        speed_change = None
        if speed != 1:
            assert self.config is not None
            if not features or self.config.feature_type == "waveform":
                features = None
            else:
                speed_change = SpeedChange(speed, self.config)
        fields = (supervision.get("custom") or {}) | (cut.get("custom") or {})
        return Utterance(
            id=cut["id"] if speed == 1 else copy_id(cut["id"], speed),
            speaker=supervision.get("speaker") or "",
            text=supervision.get("text") or "",
            frames=frames,
            storage_type=features["storage_type"] if features else "",
            storage_path=path_after_move(features, self.folder) if features else "",
            storage_key=features["storage_key"] if features else "",
            audio=self._audio(cut, speed) if self.with_audio or not features else "",
            custom={key: value for key, value in fields.items() if key not in RESERVED_FIELDS},
            transcribed=supervision.get("text") is not None,
            speed_change=speed_change,
        )

    def _audio(self, cut: dict[str, Any], speed: float) -> str:
        """Return the cut at `speed` as JSON, with only what it takes to load its audio."""
        audio = {
            key: value for key, value in cut.items() if key not in ("features", "supervisions", "custom")
        }
        audio["recording"] = with_copy_in(self.conversions, cut["recording"], cut)
        custom = audio_fields(cut)
        if custom:
            audio["custom"] = custom
        return json.dumps(audio if speed == 1 else audio_at_speed(audio, speed))
