"""Transcribing many files, and aligning whole manifests."""

from __future__ import annotations

import json
import logging
import sys
import time
from pathlib import Path
from typing import Any

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.data.segments import read_segments
from asrkit.decoding.timed.words import Transcription, placed
from asrkit.inference.results import Results
from asrkit.inference.transcriber import Transcriber

_log = logging.getLogger(__name__)


def transcribe_files(transcriber: Transcriber, files: dict[str, Path], results: Results) -> None:
    """Write the words of each file under its id, and say how much was skipped."""
    transcriber.transcribe([0.0], 16000)  # a graph that cannot be had is one error, not one a file
    started = time.perf_counter()
    total_seconds = 0.0
    skipped_seconds = 0.0
    with results.opened():
        for key, path in progress(files.items(), "transcribing", unit="files", disable=sys.stdout.isatty()):
            with results.attempt():
                if path.is_dir():
                    raise AsrkitError(f"{path} holds no audio. Give a folder of recordings, or the files.")
                transcription = transcriber.transcribe(path)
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


def align_manifest(transcriber: Transcriber, path: Path, supervisions: Path | None, results: Results) -> None:
    """Write the alignment of each supervision, timed from its own start, or the manifest with all of them added."""
    entries = read_segments(path, supervisions)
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
        word = placed(unplaced, start, start + aligned.duration)
        words.append([word.text, word.start, round(word.end - word.start, 3), round(word.confidence, 4)])
        for token in word.tokens:
            phones.append([token.text, token.start, round(token.end - token.start, 3), None])
    return {"word": words, "phone": phones}
