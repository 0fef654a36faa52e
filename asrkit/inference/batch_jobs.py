"""Transcribing many files, and aligning whole manifests."""

from __future__ import annotations

import io
import json
import logging
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.data.audio.pipe import ended_by_signal, open_pipe
from asrkit.data.audio.source import AudioSource
from asrkit.data.audio.stream import AudioStream
from asrkit.data.segments import Segment, read_segments
from asrkit.decoding.live import Settled
from asrkit.decoding.timed.words import Transcription, shift_word
from asrkit.inference.biasing import BiasingRequest
from asrkit.inference.results import Results
from asrkit.inference.speakers import transcribe_speakers
from asrkit.inference.streams import Stream
from asrkit.inference.transcriber import Transcriber

_LONGEST_ALIGNED = 3600.0
"""Seconds, of an utterance of a corpus."""
_log = logging.getLogger(__name__)


class Job(NamedTuple):
    """How `asrkit transcribe` recognises each recording, and where the words go."""

    transcriber: Transcriber
    request: BiasingRequest
    chunk_ms: int | None
    audio_track: int | None
    results: Results

    def check(self) -> None:
        """Raise if the graph cannot be had or the grammar is faulty, before any audio is read."""
        self.recognize(AudioStream.of_samples([0.0], 16000))

    def recognize(self, audio: AudioStream) -> Transcription:
        """Return the words of a whole recording; with `chunk_ms`, those that a stream finds."""
        if not self.chunk_ms:
            return self.transcriber.transcribe(audio, **self.request._asdict())
        stream = self.transcriber.stream(audio.rate, self.chunk_ms, **self.request._asdict())
        parts = list(_settled_parts(stream, audio))
        words = tuple(word for settled in parts for word in settled.words)
        matches = tuple(match for settled in parts for match in settled.matches)
        rest = stream.finish()
        return Transcription(words, rest.duration, matches=None if rest.matches is None else matches)


def _settled_parts(stream: Stream, audio: AudioStream) -> Iterator[Settled]:
    for block in audio.blocks():
        stream.accept(block)
        yield from stream.take_settled()
    stream.finish()
    yield from stream.take_settled()


def _print_live(stream: Stream, audio: AudioStream) -> None:
    """Print each word when it has settled, and an utterance to a line."""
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
                results.write(key, transcribe_speakers(source, job.recognize))
            elif results.is_plain_output:
                stream = job.transcriber.stream(source.rate, job.chunk_ms, **job.request._asdict())
                _print_live(stream, AudioStream(source))
            else:
                results.write(key, job.recognize(AudioStream(source)))


def transcribe_files(job: Job, files: dict[str, Path]) -> None:
    """Write the words of each file under its id, and say how much was skipped."""
    results = job.results
    job.check()
    started = time.perf_counter()
    total_seconds = 0.0
    skipped_seconds = 0.0
    with results.opened():
        for key, path in progress(files.items(), "transcribing", unit="files", disable=sys.stdout.isatty()):
            with results.attempt():
                if path.is_dir():
                    raise AsrkitError(f"{path} holds no audio. Give a folder of recordings, or the files.")
                source = AudioSource.of_file(path, job.audio_track, results.note_fault)
                transcription = transcribe_speakers(source, job.recognize)
                results.write(key, transcription)
                total_seconds += transcription.duration
                skipped_seconds += sum(end - start for start, end in transcription.skipped)
                if transcription.skipped == ((0, transcription.duration),):
                    _log.warning(f"{path}: no speech was detected. With --vad false the model hears it all.")
        _log.info(_summary(total_seconds, skipped_seconds, time.perf_counter() - started))


def _summary(total_seconds: float, skipped_seconds: float, taken_seconds: float) -> str:
    summary = f"{total_seconds:.0f} s of audio in {taken_seconds:.1f} s"
    if total_seconds:
        summary += f": real-time factor {taken_seconds / total_seconds:.4f}"
    if skipped_seconds:
        summary += f"; {skipped_seconds:.1f} s without speech were skipped"
    return summary


def align_corpus(transcriber: Transcriber, path: Path, results: Results) -> None:
    """Align each utterance of a corpus in any form that is recognised, and say which could not be read."""
    from asrkit.corpus.checking.check import ImportConfig, take_inventory  # the importers load torch
    from asrkit.corpus.checking.manifests import recording_entry, supervision_entry
    from asrkit.corpus.checking.problems import LEFT_OUT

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
    """Return lhotse's items of symbol, start, duration and score. It times them from the recording's start."""
    words = []
    phones = []
    for unplaced in aligned.words:
        word = shift_word(unplaced, start, start + aligned.duration)
        words.append([word.text, word.start, round(word.end - word.start, 3), round(word.confidence, 4)])
        for token in word.tokens:
            phones.append([token.text, token.start, round(token.end - token.start, 3), None])
    return {"word": words, "phone": phones}
