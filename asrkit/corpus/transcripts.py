"""A corpus as a recipe's `read` returns it, and the lhotse manifests written from it."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_json_lines
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.core.machine import num_threads
from asrkit.core.progress import progress
from asrkit.data.audio.cuts import make_recording
from asrkit.data.audio.files import UnreadableAudio
from asrkit.data.utterances import RESERVED_FIELDS

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Transcript:
    """One audio file and its text."""

    id: str
    audio: Path
    speaker: str
    text: str | None
    """None if the audio is untranscribed, and empty if it has no speech."""
    place: str
    """The file and line that the text came from, for error messages."""
    custom: Mapping[str, Any] | None = None

    def with_custom(self, **fields: Any) -> Transcript:
        """Return a copy with fields of your own, of JSON's types. A head reads them as `transcripts.custom`."""
        return replace(self, custom={**(self.custom or {}), **fields})


@dataclass(frozen=True)
class Corpus:
    """The training, tuning and test sets, each by name."""

    train: dict[str, list[Transcript]]
    tuning: dict[str, list[Transcript]]
    """The dev sets: for validation, and for tuning the decoding scales."""
    test: dict[str, list[Transcript]]
    lexicon: Path | None = None
    """The corpus's own lexicon, used unless `--lexicon` names another."""
    phones: Path | None = None
    """The list of phones that the corpus's own lexicon may use."""
    lm_arpa: Path | None = None
    """The corpus's own word LM, used unless `--lm-arpa` or `--lm-text` gives another."""
    noise: Path | None = None
    """A folder of noise recordings, used unless `--musan-dir` names another."""


def _audio_version(transcript: Transcript) -> tuple[int, int]:
    """Return the audio file's size and modification time."""
    try:
        status = transcript.audio.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise AsrkitError(
            f"{transcript.place}: the audio {transcript.audio} is missing. Restore it, or remove the line."
        ) from None
    return status.st_size, status.st_mtime_ns


def _own_fields(transcript: Transcript) -> dict[str, Any]:
    """Return the transcript's `custom` fields, or raise if a manifest cannot hold them."""
    fields = dict(transcript.custom or {})
    for name, value in fields.items():
        if name in RESERVED_FIELDS:
            raise AsrkitError(f'{transcript.place}: asrkit uses the field "{name}" itself. Rename yours.')
        try:
            json.dumps({name: value})
        except (TypeError, ValueError):
            raise AsrkitError(
                f'{transcript.place}: a manifest cannot hold the field "{name}", a {type(value).__name__}. '
                "Give text, numbers, and lists or dicts of them."
            ) from None
    return fields


def transcripts_version(transcripts: Sequence[Transcript]) -> str:
    """Return a fingerprint that changes whenever the manifests would."""

    def entries() -> Iterator[list[Any]]:
        for each in transcripts:
            entry = [each.id, str(each.audio), each.speaker, each.text, _audio_version(each)]
            yield [*entry, _own_fields(each)] if each.custom else entry

    return fingerprint(entries())


def _check_ids(transcripts: Sequence[Transcript]) -> None:
    places: dict[str, str] = {}
    for transcript in transcripts:
        if transcript.id in places:
            raise AsrkitError(
                f"{transcript.place}: the id {transcript.id} is also at {places[transcript.id]}. Keep one."
            )
        places[transcript.id] = transcript.place


def _recording(transcript: Transcript) -> dict[str, Any]:
    try:
        return make_recording(transcript.id, transcript.audio)
    except UnreadableAudio as error:
        raise AsrkitError(f"{transcript.place}: {transcript.audio} {error}") from None


def _supervision(transcript: Transcript, duration: float) -> dict[str, Any]:
    supervision = {
        "id": transcript.id,
        "recording_id": transcript.id,
        "start": 0,
        "duration": duration,
        "channel": 0,
        "text": transcript.text,
        "speaker": transcript.speaker,
        "custom": _own_fields(transcript) or None,
    }
    return {key: value for key, value in supervision.items() if value is not None}


def write_manifests(
    transcripts: Sequence[Transcript], recordings_path: Path, supervisions_path: Path
) -> float:
    """Write a recording and a supervision for each transcript, and return their hours of audio."""
    _check_ids(transcripts)
    with ThreadPoolExecutor(num_threads()) as pool:
        recordings = list(progress(pool.map(_recording, transcripts), "manifests", len(transcripts)))
    empty = [recording["id"] for recording in recordings if not recording["num_samples"]]
    if empty:
        _log.warning(f"left out {len(empty)} recordings without any samples: {some(empty)}")
    kept = [(each, recording) for each, recording in zip(transcripts, recordings) if recording["num_samples"]]
    write_json_lines(recordings_path, (recording for _, recording in kept))
    write_json_lines(
        supervisions_path, (_supervision(each, recording["duration"]) for each, recording in kept)
    )
    return sum(recording["duration"] for recording in recordings) / 3600
