"""What a recipe says about its corpus, and the lhotse manifests made from that."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.atomic import write_json_lines
from asrkit.core.compute.machine import available_cores
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.core.progress import progress
from asrkit.data.features import raise_machine_failure
from asrkit.data.utterances import RESERVED_FIELDS

_log = logging.getLogger(__name__)


class _TranscriptFields(NamedTuple):
    id: str
    audio: Path
    speaker: str
    text: str | None
    """None if that is not known, and empty if nothing is said."""
    place: str
    """The file and line that the text came from, for messages."""


class Transcript(_TranscriptFields):
    """One audio file and what is said in it."""

    custom: Mapping[str, Any] | None = None
    """It is no item of the tuple, which programs unpack into five."""

    def with_custom(self, **fields: Any) -> Transcript:
        """Return a copy with fields of your own, of types that JSON holds. A head gets them as `custom`."""
        copy = self._replace()
        copy.custom = {**(self.custom or {}), **fields}
        return copy

    def _replace(self, **changes: Any) -> Transcript:  # type: ignore[override]
        copy = super()._replace(**changes)
        copy.custom = self.custom
        return copy


@dataclass(frozen=True)
class Corpus:
    """Named sets of transcripts, by what they are for."""

    train: dict[str, list[Transcript]]
    tuning: dict[str, list[Transcript]]
    """For validation, and for choosing the scales of the search."""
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
    """Return what changes when the audio does, without reading it."""
    try:
        status = transcript.audio.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise AsrkitError(
            f"{transcript.place}: the audio {transcript.audio} is missing. Restore it, or remove the line."
        ) from None
    return status.st_size, status.st_mtime_ns


def _own_fields(transcript: Transcript) -> dict[str, Any]:
    """Return the transcript's `custom`, if a manifest can hold it."""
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


def _recording(transcript: Transcript) -> Any:
    import soundfile
    from lhotse import Recording

    try:
        soundfile.info(transcript.audio)
    except soundfile.SoundFileError as error:
        raise_machine_failure(transcript.audio, error)
        raise AsrkitError(
            f"{transcript.place}: {transcript.audio} is not audio that can be read. Replace it, or remove the line."
        ) from None
    return Recording.from_file(transcript.audio, transcript.id)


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
    with ThreadPoolExecutor(available_cores()) as pool:
        recordings = list(progress(pool.map(_recording, transcripts), "manifests", len(transcripts)))
    empty = [recording.id for recording in recordings if not recording.num_samples]
    if empty:
        _log.warning(f"left out {len(empty)} recordings without any samples: {some(empty)}")
    kept = [(each, recording) for each, recording in zip(transcripts, recordings) if recording.num_samples]
    write_json_lines(recordings_path, (recording.to_dict() for _, recording in kept))
    write_json_lines(supervisions_path, (_supervision(each, recording.duration) for each, recording in kept))
    return sum(recording.duration for recording in recordings) / 3600
