"""What a recipe says about its corpus, and the lhotse manifests made from that."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from asrkit.core.atomic import atomic_path
from asrkit.core.compute.machine import available_cores
from asrkit.core.errors import AsrkitError, some
from asrkit.core.progress import progress

_log = logging.getLogger(__name__)


class Transcript(NamedTuple):
    """One audio file and what is said in it."""

    id: str
    audio: Path
    speaker: str
    text: str
    place: str
    """The file and line that the text came from, for messages."""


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


def audio_version(transcript: Transcript) -> tuple[int, int]:
    """Return what changes when the audio does, without reading it."""
    try:
        status = transcript.audio.stat()
        return status.st_size, status.st_mtime_ns
    except OSError:
        raise AsrkitError(
            f"{transcript.place}: the audio {transcript.audio} is missing. Restore it, or remove the line."
        ) from None


def write_manifests(
    transcripts: Sequence[Transcript], recordings_path: Path, supervisions_path: Path
) -> float:
    """Write a recording and a supervision for each transcript, and return their hours of audio."""
    from lhotse import Recording, RecordingSet, SupervisionSegment, SupervisionSet

    places: dict[str, str] = {}
    for transcript in transcripts:
        if transcript.id in places:
            raise AsrkitError(
                f"{transcript.place}: the id {transcript.id} is also at {places[transcript.id]}. Keep one."
            )
        places[transcript.id] = transcript.place

    def describe(transcript: Transcript) -> Recording:
        import soundfile

        try:
            soundfile.info(transcript.audio)
        except soundfile.SoundFileError:
            raise AsrkitError(
                f"{transcript.place}: {transcript.audio} is not audio that can be read. Replace it, or remove the line."
            ) from None
        return Recording.from_file(transcript.audio, transcript.id)

    with ThreadPoolExecutor(available_cores()) as pool:
        recordings = list(progress(pool.map(describe, transcripts), "manifests", len(transcripts)))
    if empty := [recording.id for recording in recordings if not recording.num_samples]:
        _log.warning(f"left out {len(empty)} recordings without any samples: {some(empty)}")
    supervisions = [
        SupervisionSegment(r.id, r.id, 0, r.duration, text=transcript.text, speaker=transcript.speaker)
        for r, transcript in zip(recordings, transcripts)
        if r.num_samples
    ]
    with atomic_path(recordings_path) as partial:
        RecordingSet.from_recordings([r for r in recordings if r.num_samples]).to_file(partial)
    with atomic_path(supervisions_path) as partial:
        SupervisionSet.from_segments(supervisions).to_file(partial)
    return sum(recording.duration for recording in recordings) / 3600
