"""Transcribing many files and aligning whole manifests. One bad item does not stop the rest."""

from __future__ import annotations

import gzip
import json
import logging
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.data.audio.stream import AUDIO_ENDINGS, AudioStream
from asrkit.data.segments import read_segments
from asrkit.decoding.timed.formats import FORMATS, ONE_RECORDING_A_FILE
from asrkit.decoding.timed.words import Transcription, placed
from asrkit.inference.transcriber import Transcriber

_log = logging.getLogger(__name__)


class Results:
    """Where results go: one file each in `folder`, or else together into `path` or to standard output."""

    def __init__(
        self, format: str, path: Path | None, folder: Path | None, several: bool, inputs: Sequence[Path]
    ) -> None:
        if path and folder:
            raise AsrkitError("--output and --output-dir both say where to write. Keep one.")
        if several and format in ONE_RECORDING_A_FILE and not folder:
            raise AsrkitError(f"{format} holds one recording a file. Give --output-dir.")
        if format == "lhotse" and folder:
            raise AsrkitError(
                "lhotse's alignments go into one manifest. Give --output, such as aligned.jsonl.gz."
            )
        if path and (path.is_dir() or any(path.resolve() == each.resolve() for each in inputs)):
            raise AsrkitError(
                f"--output {path} is a folder or an input. Give a new file, or use --output-dir."
            )
        self.format, self._path, self._folder, self._several = format, path, folder, several
        self._stream: IO[str] = sys.stdout
        self._names: set[str] = set()
        self.done = self.failed = 0

    @contextmanager
    def opened(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._path:
                opener = gzip.open if self._path.suffix == ".gz" else open
                self._stream = stack.enter_context(
                    opener(stack.enter_context(atomic_path(self._path)), "wt", encoding="utf-8")
                )
            yield
        if self.failed:
            raise AsrkitError(f"{self.failed} of {self.done + self.failed} failed, as listed above.")

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
            self.done += 1
        except (AsrkitError, PermissionError) as error:
            if not self._several:
                raise
            self.failed += 1
            _log.error(f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error))

    def write_line(self, line: str) -> None:
        print(line, file=self._stream, flush=not self._path)

    def write(self, key: str, said: Transcription) -> None:
        ending, lines_of = FORMATS[self.format]
        key = re.sub(r"\s", "_", key).encode(errors="replace").decode()
        lines = lines_of("" if self.format == "text" and (self._folder or not self._several) else key, said)
        if not self._folder:
            for line in lines:
                self.write_line(line)
            return
        name = re.sub(r"^\.+|[/\\\0]", "_", key)
        while name.casefold() in self._names:
            name += "_"
        self._names.add(name.casefold())
        write_lines(self._folder / f"{name}{ending}", lines)


def audio_files(paths: Sequence[Path]) -> dict[str, Path]:
    """Return the files, and the audio anywhere within folders, by id: the stem, or the path if two share one."""
    files: list[Path] = []
    for path in paths:
        within = sorted(
            each for each in path.rglob("[!.]*") if each.suffix.lower() in AUDIO_ENDINGS and not each.is_dir()
        )
        files += within or [path]
    files = list(dict.fromkeys(files))
    stems = Counter(re.sub(r"\s", "_", path.stem) for path in files)
    return {
        path.stem if stems[re.sub(r"\s", "_", path.stem)] == 1 else path.as_posix(): path for path in files
    }


def transcribe_files(transcriber: Transcriber, files: dict[str, Path], results: Results) -> None:
    transcriber.transcribe([0.0], 16000)  # a graph that cannot be had is one error, not one a file
    started, seconds = time.perf_counter(), 0.0
    with results.opened():
        for key, path in progress(files.items(), "transcribing", unit="files", disable=sys.stdout.isatty()):
            with results.attempt():
                if path.is_dir():
                    raise AsrkitError(
                        f"{path} holds no audio: no file there ends in {', '.join(AUDIO_ENDINGS)}."
                    )
                said = transcriber.transcribe(AudioStream.open(path))
                results.write(key, said)
                seconds += said.duration
        taken = time.perf_counter() - started
        _log.info(
            f"{seconds:.0f} s of audio in {taken:.1f} s"
            + (f": real-time factor {taken / seconds:.4f}" if seconds else "")
        )


def align_manifest(transcriber: Transcriber, path: Path, supervisions: Path | None, results: Results) -> None:
    """lhotse counts alignments from the start of the recording. The other formats count from the supervision's."""
    with results.opened():
        for entry, segments in progress(
            read_segments(path, supervisions), "aligning", disable=sys.stdout.isatty()
        ):
            for segment in segments:
                with results.attempt():
                    supervision = segment.supervision
                    said = transcriber.align(segment.audio(), str(supervision.get("text") or ""))
                    if results.format != "lhotse":
                        results.write(str(supervision["id"]), said)
                        continue
                    words = [
                        placed(word, segment.start, segment.start + said.duration) for word in said.words
                    ]
                    supervision["alignment"] = (supervision.get("alignment") or {}) | {
                        "word": [
                            [w.text, w.start, round(w.end - w.start, 3), round(w.confidence, 4)]
                            for w in words
                        ],
                        "phone": [
                            [t.text, t.start, round(t.end - t.start, 3), None]
                            for w in words
                            for t in w.tokens
                        ],
                    }
            if results.format == "lhotse":
                results.write_line(json.dumps(entry, ensure_ascii=False))
