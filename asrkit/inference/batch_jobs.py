"""What `asrkit transcribe` and `asrkit align` do: going through files, pipes and manifests, and writing results."""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import logging
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.outputs import OutputFolder, check_output_file
from asrkit.core.progress import progress
from asrkit.data.audio.cuts import Segment, read_segments
from asrkit.data.audio.pipe import ended_by_signal, open_pipe
from asrkit.data.audio.stream import AudioSource, AudioStream
from asrkit.decoding.live import Settled
from asrkit.decoding.timed.formats import FORMATS, ONE_RECORDING_A_FILE
from asrkit.decoding.timed.words import Transcription, shift_word
from asrkit.inference.streams import Stream
from asrkit.inference.transcriber import BiasingRequest, Transcriber
from asrkit.inference.windows import Pending, read_ahead, submit_speakers

_LONGEST_ALIGNED = 3600.0
"""Seconds: the longest utterance of a corpus that `align` takes."""
_LONGEST_NAME = 180
"""Bytes. With its extension and the prefix of a partial file, a name must fit into a file system's 255."""
_log = logging.getLogger(__name__)


class Results:
    """Writes a file for each recording into `folder`, or else everything to `path` or to standard output.

    An error in one recording is reported, and does not stop the others.

    Args:
        format: a key of `FORMATS`, or "lhotse".
        several: whether the inputs may be more than one recording.
        inputs: the files that must not be overwritten.
    """

    def __init__(
        self, format: str, path: Path | None, folder: Path | None, several: bool, inputs: Iterable[Path]
    ) -> None:
        if path and folder:
            raise AsrkitError("--output and --output-dir both say where to write. Keep one.")
        if several and format in ONE_RECORDING_A_FILE and not folder:
            raise AsrkitError(f"{format} holds one recording a file. Give --output-dir.")
        if format == "lhotse" and folder:
            raise AsrkitError(
                "lhotse's alignments go into one manifest. Give --output, such as aligned.jsonl.gz."
            )
        if path:
            check_output_file(path, "--output", inputs)
        self.format = format
        self.is_plain_output = format == "text" and not (path or folder)
        self._path = path
        self._folder = OutputFolder(folder, "--output-dir", inputs) if folder else None
        self._several = several
        self._stream: IO[str] = sys.stdout
        self._taken_names: set[str] = set()
        self._attempts = 0
        self._present = 0
        self._faults: dict[int, Exception] = {}
        """Each failed attempt's error, by the attempt's number."""
        self._has_written = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Open the output for the block, and raise after it if any item failed.

        If every item failed, an existing output file is not replaced.
        """
        with ExitStack() as stack:
            if self._path:
                partial = stack.enter_context(atomic_path(self._path))
                open_file = gzip.open if self._path.suffix == ".gz" else open
                self._stream = stack.enter_context(open_file(partial, "wt", encoding="utf-8"))
            yield
            if not self._has_written:
                self._raise_faults()
        self._raise_faults()

    @contextmanager
    def attempt(self, resumed: int | None = None) -> Iterator[int]:
        """Process one item in the block, and yield its number, with which a later block can resume it.

        Bad input is noted, and the next item can follow.
        """
        self._attempts += resumed is None
        self._present = resumed or self._attempts
        try:
            yield self._present
        except (AsrkitError, PermissionError) as error:
            self.note_fault(error)

    def note_fault(self, error: Exception) -> None:
        """Count the present item as failed, though a part of it may still be written."""
        self._faults[self._present] = error
        if self._several:
            _log.error(f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error))

    def _raise_faults(self) -> None:
        if self._faults and self._several:
            raise AsrkitError(f"{len(self._faults)} of {self._attempts} failed, as listed above.")
        if self._faults:
            raise self._faults[self._attempts]

    def check_free(self, key: str) -> None:
        """Raise now if the file of `key` may not be written, since a pipe cannot be read twice."""
        if self._folder:
            self._folder.check(self._folder.folder / f"{key}{FORMATS[self.format].ending}")

    def write_line(self, line: str) -> None:
        print(line, file=self._stream, flush=not self._path)
        self._has_written = True

    def write(self, key: str, transcription: Transcription) -> None:
        """Write the words of the recording whose id is `key`."""
        format = FORMATS[self.format]
        key = re.sub(r"\s", "_", key).encode(errors="replace").decode()
        stands_alone = self._folder is not None or not self._several
        lines = format.lines("" if self.format == "text" and stands_alone else key, transcription)
        if not self._folder:
            for line in lines:
                self.write_line(line)
            return
        path = self._folder.folder / f"{self._free_name(key)}{format.ending}"
        lines = list(lines)
        # A file that already holds these lines loses nothing by being replaced, whoever wrote it.
        if path.is_file() and path.read_bytes() == "".join(f"{line}\n" for line in lines).encode():
            self._folder.record(path)
        with self._folder.writing(path):
            write_lines(path, lines)

    def _free_name(self, key: str) -> str:
        """Return a file name for an id. It cannot leave the folder, and is unique even if case is ignored."""
        name = re.sub(r"^\.+|[/\\\0]", "_", key)
        if len(name.encode()) > _LONGEST_NAME:
            digest = hashlib.sha256(name.encode()).hexdigest()[:8]
            name = f"{name.encode()[:_LONGEST_NAME].decode(errors='ignore')}-{digest}"
            _log.warning(f"{key} is too long for a file's name, so its file is named {name}")
        while name.casefold() in self._taken_names:
            name += "_"
        self._taken_names.add(name.casefold())
        return name


class Job(NamedTuple):
    """How `asrkit transcribe` recognises each recording, and where the words go."""

    transcriber: Transcriber
    request: BiasingRequest
    chunk_ms: int | None
    audio_track: int | None
    results: Results

    def check(self) -> None:
        """Load the graph and compile the grammar, so that their errors come before any audio is read."""
        self.start_batch()(AudioStream.of_samples([0.0], 16000))()

    def start_batch(self) -> Callable[[AudioStream], Pending]:
        """Return the function that submits a recording. With `chunk_ms`, its words are those that a stream finds."""
        return self._submit_to_stream if self.chunk_ms else self.transcriber.start_batch(self.request)

    def _submit_to_stream(self, audio: AudioStream) -> Pending:
        assert self.chunk_ms
        stream = self.transcriber.stream(audio.rate, self.chunk_ms, **self.request._asdict())
        parts = list(_settled_parts(stream, audio))
        words = tuple(word for settled in parts for word in settled.words)
        matches = tuple(match for settled in parts for match in settled.matches)
        rest = stream.finish()
        return lambda: Transcription(words, rest.duration, matches=None if rest.matches is None else matches)


def _settled_parts(stream: Stream, audio: AudioStream) -> Iterator[Settled]:
    for block in audio.blocks():
        stream.accept(block)
        yield from stream.take_settled()
    stream.finish()
    yield from stream.take_settled()


def _print_live(stream: Stream, audio: AudioStream) -> None:
    """Print each word when it has settled, with one utterance on each line."""
    space = ""
    for settled in _settled_parts(stream, audio):
        for word in settled.words:
            print(space + word.text, end="")
            space = " "
        if space and (settled.ends_utterance or settled.matches):
            print()
            space = ""
        sys.stdout.flush()


def transcribe_pipe(job: Job, pipe: io.BufferedReader, key: str, rate: int) -> None:
    """Write the words of a pipe, up to its end or to Ctrl-C. `rate` is that of bare samples."""
    results = job.results
    results.check_free(key)
    job.check()
    with ended_by_signal(pipe), results.opened():
        if job.chunk_ms:
            _log.info("listening")
        with open_pipe(pipe, key, rate, bool(job.chunk_ms), job.audio_track, results.note_fault) as source:
            if not job.chunk_ms:
                results.write(key, submit_speakers(source, job.start_batch())())
            elif results.is_plain_output:
                stream = job.transcriber.stream(source.rate, job.chunk_ms, **job.request._asdict())
                _print_live(stream, AudioStream(source))
            else:
                results.write(key, job.start_batch()(AudioStream(source))())


def transcribe_files(job: Job, files: dict[str, Path]) -> None:
    """Write the words of each file under its id, and say how much was skipped."""
    results = job.results
    job.check()
    started = time.perf_counter()
    total_seconds = 0.0
    skipped_seconds = 0.0
    attempts = {}

    def read(key: str, submit: Callable[[AudioStream], Pending]) -> Pending | None:
        with results.attempt() as attempts[key]:
            if files[key].is_dir():
                raise AsrkitError(f"{files[key]} holds no audio. Give a folder of recordings, or the files.")
            return submit_speakers(
                AudioSource.of_file(files[key], job.audio_track, results.note_fault), submit
            )
        return None

    with results.opened():
        keys = progress(files, "transcribing", unit="files", disable=sys.stdout.isatty())
        for key, pending in read_ahead(
            keys, read, job.start_batch(), job.transcriber.model.network.batch_seconds
        ):
            if pending is None:
                continue
            with results.attempt(attempts.pop(key)):
                transcription = pending()
                results.write(key, transcription)
                total_seconds += transcription.duration
                skipped_seconds += sum(end - start for start, end in transcription.skipped)
                if transcription.skipped == ((0, transcription.duration),):
                    _log.warning(
                        f"{files[key]}: no speech was detected. With --vad false, all of it is decoded."
                    )
        _log.info(_summary(total_seconds, skipped_seconds, time.perf_counter() - started))


def _summary(total_seconds: float, skipped_seconds: float, taken_seconds: float) -> str:
    summary = f"{total_seconds:.0f} s of audio in {taken_seconds:.1f} s"
    if total_seconds:
        summary += f": real-time factor {taken_seconds / total_seconds:.4f}"
    if skipped_seconds:
        summary += f"; {skipped_seconds:.1f} s without speech were skipped"
    return summary


def align_corpus(transcriber: Transcriber, path: Path, results: Results) -> None:
    """Align each utterance of a corpus in any form that `asrkit new` reads, and report those that are unreadable."""
    from asrkit.corpus.checking.check import ImportConfig, take_inventory  # the importers load torch
    from asrkit.corpus.checking.inventory import LEFT_OUT, recording_entry, supervision_entry

    with tempfile.TemporaryDirectory() as work:
        inventory = take_inventory(path, ImportConfig(max_seconds=_LONGEST_ALIGNED), Path(work), None)

        def entries() -> Iterator[tuple[dict[str, Any], list[Segment]]]:
            for utterance in inventory.utterances():
                recording = inventory.recording(utterance.recording)
                supervision = supervision_entry(utterance, recording)
                audio = recording_entry(recording, inventory.conversions)
                yield supervision, [Segment(supervision, audio, utterance.start, utterance.place)]

        for line in inventory.problems.lines():
            _log.warning(line)
        _align_entries(transcriber, entries(), results)
    if left_out := inventory.problems.total(LEFT_OUT):
        raise AsrkitError(f"{left_out} were left out, as listed above.")


def align_manifest(transcriber: Transcriber, path: Path, supervisions: Path | None, results: Results) -> None:
    _align_entries(transcriber, read_segments(path, supervisions), results)


def _align_entries(
    transcriber: Transcriber, entries: Iterable[tuple[dict[str, Any], list[Segment]]], results: Results
) -> None:
    """Write the alignment of each supervision, timed from its own start, or the manifest with all of them added."""
    with results.opened():
        for entry, segments in progress(entries, "aligning", disable=sys.stdout.isatty()):
            for segment in segments:
                supervision = segment.supervision
                with results.attempt():
                    aligned = transcriber.align(segment.audio(), str(supervision.get("text") or ""))
                    if results.format == "lhotse":
                        earlier = supervision.get("alignment") or {}
                        supervision["alignment"] = earlier | _lhotse_alignment(aligned, segment.start)
                    else:
                        results.write(str(supervision["id"]), aligned)
            if results.format == "lhotse":
                results.write_line(json.dumps(entry, ensure_ascii=False))


def _lhotse_alignment(aligned: Transcription, start: float) -> dict[str, Any]:
    """Return lhotse's alignment items: symbol, start, duration and score, timed from the recording's start."""
    words = []
    phones = []
    for unplaced in aligned.words:
        word = shift_word(unplaced, start, start + aligned.duration)
        words.append([word.text, word.start, round(word.end - word.start, 3), round(word.confidence, 4)])
        for token in word.tokens:
            phones.append([token.text, token.start, round(token.end - token.start, 3), None])
    return {"word": words, "phone": phones}
