"""asrkit label: transcribing audio that has no text, and keeping the most confident utterances for training."""

from __future__ import annotations

import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.core.locking import locked_folder
from asrkit.core.progress import progress
from asrkit.data.audio.folders import find_recordings
from asrkit.data.audio.speakers import split_speakers
from asrkit.data.audio.stream import AudioSource, AudioStream
from asrkit.data.utterances import MODEL_LABELLED
from asrkit.decoding.timed.words import Transcription, Word
from asrkit.inference.labelling.cutting import LONGEST, WordRange, cut_in_pauses
from asrkit.inference.labelling.output import (
    Journal,
    LabelledSegment,
    Recording,
    check_output_folder,
    version_of,
    write_output,
)
from asrkit.inference.transcriber import Transcriber
from asrkit.inference.windows import Pending, read_ahead

_SHORTEST = 1.0
"""Seconds."""
_WAIT_SECONDS = 3600

_LESS_CONFIDENT = "the model is less sure of it"
_NO_WORDS = "no word was heard"
_NOT_CUT = f"its pauses give no segment of {_SHORTEST:g} to {LONGEST:g} s"
_log = logging.getLogger(__name__)


def _make_segment(words: Sequence[Word], start: float, end: float, cause: str = "") -> LabelledSegment:
    confidence = statistics.fmean(word.confidence for word in words)
    return LabelledSegment(start, end, Transcription(tuple(words), 0).text, confidence, cause)


def _cut_segments(transcription: Transcription) -> list[LabelledSegment]:
    """Return a short recording as one segment, and a long one cut in its pauses."""
    words = transcription.words
    if not words:
        return [LabelledSegment(0, transcription.duration, "", 0, _NO_WORDS)]
    if transcription.duration <= LONGEST:
        return [_make_segment(words, 0, transcription.duration)]
    pieces = cut_in_pauses(words, range(len(words) + 1), transcription.duration, _SHORTEST)
    segments = []
    done = 0
    for piece in [*pieces, WordRange(len(words), len(words), 0, 0)]:
        if between := words[done : piece.first]:
            segments.append(_make_segment(between, between[0].start, between[-1].end, _NOT_CUT))
        if own := words[piece.first : piece.stop]:
            segments.append(_make_segment(own, piece.start, piece.end))
        done = piece.stop
    return segments


def _keep_most_confident(recordings: Sequence[Recording], share: float) -> list[Recording]:
    """Return the recordings with only the most confident `share` of their speech, by duration, marked as kept."""
    ranked = sorted(
        (-segment.confidence, index, number, segment.end - segment.start)
        for index, recording in enumerate(recordings)
        for number, segment in enumerate(recording.segments)
        if not segment.left_out_for
    )
    seconds_left = share * sum(seconds for *_, seconds in ranked)
    chosen = [recording._replace(segments=list(recording.segments)) for recording in recordings]
    for _, index, number, seconds in ranked:
        if seconds_left <= 0:
            segments = chosen[index].segments
            segments[number] = segments[number]._replace(left_out_for=_LESS_CONFIDENT)
        seconds_left -= seconds
    return chosen


def _read_file(
    key: str, path: Path, submit: Callable[[AudioStream], Pending]
) -> Callable[[], Recording] | str:
    """Return a function that gives the recording with its segments, or the error message if it cannot be read."""

    def finish() -> Recording:
        segments = []
        for channel, pending in channels.items():
            segments += [segment._replace(channel=channel) for segment in _cut_segments(pending())]
        return recording._replace(segments=sorted(segments))

    try:
        if path.is_dir():
            raise AsrkitError(f"{path} holds no audio. Give a folder of recordings, or the files.")
        source = AudioSource.of_file(path)
        channels = {}
        for channel, stream in (split_speakers(source) or {0: AudioStream(source)}).items():
            channels[channel] = submit(stream)
        recording = Recording.of(key, path, stream, [])
        return finish
    except AsrkitError as error:
        return str(error)
    except PermissionError as error:
        return f"{path}: {error.strerror}"


def _model_version(model: str, facts: Mapping[str, object]) -> str:
    """Return a digest of the model's files and settings."""
    files = sorted(
        path
        for path in Path(model).glob("*")
        if path.suffix in (".pt", ".onnx", ".json", ".npz", ".safetensors")
    )
    if Path(model).is_file():  # a checkpoint, which training may overwrite
        files.append(Path(model))
    lm = facts.get("lm")
    facts = {**facts, "runtime": facts.get("runtime") or "torch"}  # the default runtime gives torch's words
    return fingerprint(repr(facts), [version_of(path) for path in files], version_of(Path(str(lm))))


def label_files(
    load: Callable[[], Transcriber],
    audio: Sequence[Path],
    folder: Path,
    keep: float,
    facts: Mapping[str, object],
    job: tuple[int, int] = (0, 1),
) -> tuple[list[Recording], list[str]]:
    """Transcribe this job's share of the files that the journal lacks. The model is loaded only if there are any.

    `job` is (rank, ranks). The last rank to finish writes `folder`, and returns all recordings and the errors of the
    files that could not be read.
    """
    rank, num_ranks = job
    files = find_recordings(audio)
    if not any(path.exists() for path in audio):
        raise AsrkitError(f"{some(audio)}: there is no such file or folder.")
    versions = {key: version_of(path) for key, path in files.items()}
    check_output_folder(folder)
    journal = Journal(folder, _model_version(str(facts["model"]), facts), rank)
    done = journal.read()
    own = list(files)[rank::num_ranks]
    waiting = [key for key in own if not isinstance(done.get(versions[key]), Recording)]
    if len(waiting) < len(own):
        _log.info(f"{len(own) - len(waiting):,} of {len(own):,} files were transcribed before")
    if waiting:
        transcriber = load()
        transcriber.transcribe([0.0], 16000)  # a model that cannot decode fails once, not for every file
        for key, read in read_ahead(
            progress(waiting, "labelling", unit="files"),
            lambda key, submit: _read_file(key, files[key], submit),
            transcriber.start_batch(),
            transcriber.model.network.batch_seconds,
        ):
            journal.add(versions[key], read if isinstance(read, str) else read())

    with locked_folder(folder, "--output-dir", wait_seconds=_WAIT_SECONDS):
        done = journal.read()
        missing = sum(version not in done for version in versions.values())
        if missing:
            _log.info(
                f"rank {rank} is done. {missing:,} files remain, and the last rank to finish writes {folder}"
            )
            return [], []
        results = {key: done[version] for key, version in versions.items()}
        recordings = [each._replace(id=key) for key, each in results.items() if isinstance(each, Recording)]
        failures = [each for each in results.values() if isinstance(each, str)]
        chosen = _keep_most_confident(recordings, keep)
        write_output(folder, chosen, {**facts, "keep": keep}, failures, {MODEL_LABELLED: True})
    return chosen, failures
