"""The commands that run a model on recordings: `asrkit transcribe`, `align`, `segment` and `label`."""

from __future__ import annotations

import itertools
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from asrkit.core.errors import AsrkitError
from asrkit.core.machine import set_num_threads
from asrkit.core.settings import bounded, named, positional, repeated
from asrkit.core.textfile import read_text

if TYPE_CHECKING:
    from asrkit.inference.batch_jobs import Job
    from asrkit.inference.transcriber import Transcriber

_MODEL_FILES = (
    *("*.pt", "*.onnx", "*.npz", "*.safetensors", "*.y*ml"),
    *("export.json", "*config.json", "vocab.json", "tokens.txt", "words.txt", "lexicon*.txt"),
)
_TABLE_ENDINGS = (".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_TRANSCRIBE_FORMATS = ("text", "json", "ctm", "srt", "vtt", "textgrid")
_ALIGN_FORMATS = ("ctm", "phone-ctm", "textgrid", "json", "srt", "vtt", "lhotse")
_log = logging.getLogger(__name__)


def _format_of(output: Path | None, formats: tuple[str, ...]) -> str:
    """Return the format that the output file's extension implies, or else the first of `formats`."""
    name = output.name.lower().removesuffix(".gz") if output else ""
    ending = name.rpartition(".")[2]
    implied = {"txt": "text", "jsonl": "lhotse" if "lhotse" in formats else "json"}.get(ending, ending)
    return implied if implied in formats else formats[0]


@dataclass(frozen=True)
class ModelArguments:
    model: str = positional("MODEL")
    """An export, an exp/ folder, a checkpoint or a Hugging Face model."""
    epoch: str | None = None
    """The checkpoint of an exp/ folder: an epoch's number, best or last. If unset, the last."""
    avg: int = bounded(1, 1, 10_000)
    """Average the weights of this many epochs, ending with that one."""
    data_dir: Path | None = None
    """The data/ folder that an exp/ folder was trained on, if it has moved."""
    runtime: Literal["torch", "onnx", "onnx-int8"] | None = None
    """What runs an export's network. If unset, onnx for a small export on a CPU, and otherwise torch. An export that
    holds only the 8-bit model always uses onnx-int8."""
    language: str | None = None
    """The spoken language, in the code of a multilingual Hugging Face model: de for Parakeet and Whisper, deu for
    MMS. If unset, Parakeet and Whisper detect it."""
    plugin: tuple[Path, ...] = repeated()
    """A Python file that registers the model's family, encoder, search or scorers. It may be repeated."""
    num_threads: int | None = bounded(None, 1, 10_000)
    """CPU threads. If unset, OMP_NUM_THREADS, or one for each core."""

    def files(self) -> list[Path]:
        """Return the files that the model and its plugins are read from, which no output may replace."""
        folder = Path(self.model).expanduser()
        return [folder, *self.plugin, *(path for pattern in _MODEL_FILES for path in folder.glob(pattern))]

    def load_transcriber(self, **options: Any) -> Transcriber:
        set_num_threads(self.num_threads)
        from asrkit.inference.transcriber import Transcriber

        return Transcriber(
            self.model,
            epoch=self.epoch,
            avg=self.avg,
            data_dir=self.data_dir,
            runtime=self.runtime,
            language=self.language,
            **options,
        )


@dataclass(frozen=True, kw_only=True)
class _ModelCommand:
    loading: ModelArguments
    """The model."""


@dataclass(frozen=True, kw_only=True)
class _ResultsCommand(_ModelCommand):
    output: Path | None = None
    """Write to this file, in place of standard output."""
    output_dir: Path | None = None
    """Write one file for each recording into this folder."""
    audio_track: int | None = bounded(None, 1, 10_000)
    """The track of a file that has several, from 1. If unset, the one that a media player takes."""


@dataclass(frozen=True, kw_only=True)
class TranscribeCommand(_ResultsCommand):
    """Transcribe audio files, with word times and confidences."""

    HELP_GROUPS: ClassVar[dict[str, tuple[str, ...]]] = {
        "Input and output": (
            "format",
            "output",
            "output_dir",
            "audio_track",
            "sampling_rate",
            "vad",
            "chunk_ms",
        ),
        "The search": ("lm", "lm_scale", "word_penalty", "blank_penalty", "beam"),
        "Phrases and grammars": ("phrases", "phrase_scale", "grammar", "spot", "min_confidence"),
    }

    audio: tuple[Path, ...] = positional("AUDIO")
    """Files, folders of files, or - for standard input."""
    format: str | None = named(None, _TRANSCRIBE_FORMATS)
    """If unset, it follows the extension of --output, or is text."""
    sampling_rate: int | None = None
    """The rate of raw samples in a pipe, in Hz. If unset, 16000."""
    vad: bool = True
    """Skip the audio in which voice activity detection finds no speech."""
    chunk_ms: int | None = bounded(None, 1, 10_000)
    """Recognise as a stream, in chunks of up to this many milliseconds."""
    lm: Path | None = None
    """An ARPA file or plain text, in place of the model's own LM."""
    lm_scale: float | None = None
    """The factor on the LM's log probabilities. If this or a penalty is unset, the model's tuned value is used."""
    word_penalty: float | None = None
    """Subtracted from a path's score for each word."""
    blank_penalty: float | None = None
    """Subtracted from blank's log probability in each frame."""
    beam: float | None = bounded(None, 0, above=True)
    """Prune paths that score this far below the best."""
    phrases: Path | None = None
    """A file of words and phrases to favour, one a line. The lexicon need not have them."""
    phrase_scale: float | None = None
    """The bonus for each token of a phrase."""
    grammar: Path | None = None
    """A file of all that may be said, one phrase a line or as JSGF. Other speech gives no words."""
    spot: bool = False
    """Keyword spotting: output only the phrases or the grammar's sentences, wherever they occur in running speech."""
    min_confidence: float | None = None
    """Leave out a sentence or a spotted phrase whose confidence is lower than this, from 0 to 1."""

    def _job(self, several: bool, audio: Iterable[Path]) -> Job:
        from asrkit.inference.batch_jobs import Job, Results
        from asrkit.inference.transcriber import BiasingRequest

        request = BiasingRequest.of(self.phrases, self.grammar, self.spot, self.min_confidence)
        if self.phrase_scale is not None and not request.boosts:
            raise AsrkitError("--phrase-scale applies to --phrases, or to --spot. Leave it out.")
        inputs = [*audio, *filter(None, (self.lm, self.phrases, self.grammar)), *self.loading.files()]
        results = Results(
            self.format or _format_of(self.output, _TRANSCRIBE_FORMATS),
            self.output,
            self.output_dir,
            several,
            inputs,
        )
        transcriber = self.loading.load_transcriber(
            lm=self.lm,
            lm_scale=self.lm_scale,
            word_penalty=self.word_penalty,
            blank_penalty=self.blank_penalty,
            beam=self.beam,
            vad=self.vad,
            phrase_scale=self.phrase_scale,
            needs=[
                *(["frame scores"] if self.phrases or self.grammar else []),
                *(["streaming"] if self.chunk_ms else []),
            ],
        )
        return Job(transcriber, request, self.chunk_ms, self.audio_track, results)

    def run(self) -> None:
        from asrkit.data.audio.folders import find_recordings
        from asrkit.inference.batch_jobs import transcribe_files, transcribe_pipe

        pipes = [path for path in self.audio if path == Path("-") or path.is_fifo()]
        if pipes:
            path = pipes[0]
            if len(self.audio) > 1:
                raise AsrkitError(
                    f"{path} is a pipe, and cannot be given beside files. Run the command for each."
                )
            is_stdin = path == Path("-")
            job = self._job(False, [Path("/dev/stdin") if is_stdin else path])
            rate = 16000 if self.sampling_rate is None else self.sampling_rate
            opened: Any = nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb")
            with opened as pipe:
                transcribe_pipe(job, pipe, "stdin" if is_stdin else path.stem, rate)
            return
        if self.sampling_rate is not None:
            raise AsrkitError("--sampling-rate is for a pipe. Files say their own rate, so leave it out.")
        files = find_recordings(self.audio)
        several = len(self.audio) > 1 or self.audio[0].is_dir()
        transcribe_files(self._job(several, files.values()), files)


@dataclass(frozen=True, kw_only=True)
class AlignCommand(_ResultsCommand):
    """Find the times of a known text's words and phones."""

    audio: Path = positional("AUDIO")
    """A file, lhotse's cuts or recordings (.jsonl.gz), or a corpus in any form that `asrkit new` reads."""
    text: str | None = positional("TEXT", optional=True)
    """A text file, the words in quotes, or lhotse's supervisions."""
    format: str | None = named(None, _ALIGN_FORMATS)
    """If unset, it follows the extension of --output, or is ctm."""

    def _format(self) -> str:
        return self.format or _format_of(self.output, _ALIGN_FORMATS)

    def _corpus_files(self) -> Iterator[Path]:
        """Yield the files in a corpus's folder, except those with the extension of this command's output."""
        ending = {"lhotse": ".jsonl", "phone-ctm": ".ctm"}.get(self._format(), f".{self._format()}")
        if self.output and self.audio.is_dir():
            yield from (path for path in self.audio.rglob("*") if ending not in path.suffixes)

    def run(self) -> None:
        from asrkit.data.audio.cuts import is_manifest
        from asrkit.inference.batch_jobs import Results, align_corpus, align_manifest

        is_corpus = self.audio.is_dir() or (self.text is None and self.audio.suffix.lower() in _TABLE_ENDINGS)
        several = is_corpus or is_manifest(self.audio)
        text_is_file = os.path.isfile(self.text or "")
        if several and self.audio_track:
            raise AsrkitError(
                "--audio-track is for one file. Leave it out, and each recording's default is read."
            )
        texts = [Path(str(self.text))] if text_is_file else []
        inputs = itertools.chain([self.audio], texts, self.loading.files(), self._corpus_files())
        results = Results(self._format(), self.output, self.output_dir, several, inputs)
        load_aligner = partial(self.loading.load_transcriber, needs=["alignment"])
        if is_corpus:
            if self.text:
                raise AsrkitError(f"{self.audio} is a corpus, whose texts lie within it. Leave out TEXT.")
            align_corpus(load_aligner(), self.audio, results)
            return
        if several:
            supervisions = Path(self.text) if self.text else None
            align_manifest(load_aligner(), self.audio, supervisions, results)
            return

        if self.text is None or results.format == "lhotse":
            raise AsrkitError(
                f"{self.audio} is no manifest (.jsonl.gz), so it needs TEXT, and another format than lhotse."
            )
        if not text_is_file and self.text.lower().endswith((".txt", ".lab")):
            raise AsrkitError(f"{self.text}: there is no such file.")
        text = read_text(Path(self.text)) if text_is_file else self.text
        with results.opened():
            aligned = load_aligner().align(self.audio, text, audio_track=self.audio_track)
            results.write(self.audio.stem, aligned)


def _facts(loading: ModelArguments) -> dict[str, object]:
    """Return the settings that the report names."""
    return {name: getattr(loading, name) for name in ("model", "epoch", "avg", "runtime", "language")}


@dataclass(frozen=True, kw_only=True)
class SegmentCommand(_ModelCommand):
    """Cut long recordings with an inexact text into training utterances."""

    audio: Path = positional("AUDIO")
    """A recording, or a folder of recordings."""
    text: Path = positional("TEXT")
    """Its text or subtitles, or a folder with a file of the same name for each recording."""
    output_dir: Path
    """Where the manifests and the report go."""
    text_language: str = "en"
    """The language in which the text's numbers are read."""

    def run(self) -> None:
        from asrkit.inference.labelling.segment import segment

        facts = _facts(self.loading) | {"text_language": self.text_language}
        transcriber = self.loading.load_transcriber(needs=["frame scores", "alignment"])
        segment(transcriber, self.audio, self.text, self.output_dir, self.text_language, facts)


def _rank_and_size(given: str | None) -> tuple[int, int]:
    """Return this process's rank, from 0, and the number of ranks."""
    if given is None:
        for rank, size in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
            if rank in os.environ and size in os.environ and "SLURM_PTY_PORT" not in os.environ:
                return int(os.environ[rank]), int(os.environ[size])
        return 0, 1
    found = re.fullmatch(r"(\d+)/(\d+)", given)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise AsrkitError(f'--job must be K/N, from 1/N to N/N, not "{given}".')
    return int(found[1]) - 1, int(found[2])


@dataclass(frozen=True, kw_only=True)
class LabelCommand(_ModelCommand):
    """Transcribe audio that has no text, and keep the most confident part for training."""

    audio: tuple[Path, ...] = positional("AUDIO")
    """Files, or folders of files."""
    output_dir: Path
    """Where the manifests and the report go."""
    keep: float = bounded(0.7, 0, 1, above=True)
    """The share of the speech that is kept."""
    lm: Path | None = None
    """An ARPA file or plain text, in place of the model's own LM."""
    job: str | None = None
    """K/N: transcribe only the K-th of N shares, from 1. Under torchrun or srun, each rank takes its own."""

    def run(self) -> None:
        from asrkit.inference.labelling.label import label_files

        job = _rank_and_size(self.job)
        local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID")
        if local_rank and job[1] > 1:
            from asrkit.core.devices import take_gpu

            take_gpu(int(local_rank))
        transcriber = self.loading.load_transcriber(lm=self.lm)
        facts = _facts(self.loading) | {"lm": self.lm}
        done, failures = label_files(lambda: transcriber, self.audio, self.output_dir, self.keep, facts, job)
        for failure in failures:
            _log.error(failure)
        if failures:
            raise AsrkitError(f"{len(failures)} of {len(done) + len(failures)} failed, as listed above.")
