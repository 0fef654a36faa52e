"""`asrkit transcribe` and `asrkit align`: their arguments, and what they call."""

from __future__ import annotations

import itertools
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrkit.cli.models import add_model_arguments, load_transcriber, model_files
from asrkit.cli.options import count, flag, number, positive
from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text

if TYPE_CHECKING:
    from asrkit.inference.batch_jobs import Job

_TABLE_ENDINGS = (".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


def _switch(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise ArgumentTypeError(f'must be true or false, not "{text}"')
    return text.lower() in _TRUE


def _add_shared_arguments(command: ArgumentParser, formats: tuple[str, ...]) -> None:
    add_model_arguments(command)
    flag(command, "format", "default: by --output's ending, else the first", choices=formats, type=str.lower)
    flag(command, "output", "write to this file, not to standard output", type=Path, metavar="FILE")
    flag(command, "output-dir", "write one file a recording into this folder", type=Path, metavar="DIR")
    track = "of a file with several, from 1; default: the one that a player takes"
    flag(command, "audio-track", track, type=count, metavar="N")
    command.set_defaults(formats=formats)


def add_transcribe_arguments(command: ArgumentParser) -> None:
    _add_shared_arguments(command, ("text", "json", "ctm", "srt", "vtt", "textgrid"))
    command.add_argument(
        "audio", metavar="AUDIO", nargs="+", type=Path, help="files, folders of them, or - for a pipe"
    )
    lm = "an ARPA file or plain text, in place of the model's own LM"
    flag(command, "lm", lm, type=Path, metavar="FILE")
    flag(command, "lm-scale", "the factor on the LM's log probabilities", type=number, metavar="X")
    flag(command, "word-penalty", "taken from the score for every word", type=number, metavar="X")
    flag(command, "blank-penalty", "taken from blank on every frame", type=number, metavar="X")
    flag(command, "beam", "drop paths this far below the best", type=positive, metavar="X")
    vad = "skip what a voice detector does not take for speech; default: true"
    flag(command, "vad", vad, type=_switch, default=True, metavar="BOOL")
    chunk = "recognise as a stream, in chunks of up to this many milliseconds"
    flag(command, "chunk-ms", chunk, type=count, metavar="N")
    rate = "of bare samples in a pipe; default: 16000"
    flag(command, "sampling-rate", rate, type=int, metavar="HZ")
    phrases = "words and phrases to favour, one a line; the lexicon need not have them"
    flag(command, "phrases", phrases, type=Path, metavar="FILE")
    flag(command, "phrase-scale", "the bonus for each token of a phrase", type=number, metavar="X")
    grammar = "all that may be said, one phrase a line or as JSGF; anything else gives no words"
    flag(command, "grammar", grammar, type=Path, metavar="FILE")
    spot = "give only the phrases or the grammar's sentences, wherever they stand in running speech"
    flag(command, "spot", spot, action="store_true")
    least = "from 0 to 1; leave out a sentence or a spotted phrase with less"
    flag(command, "min-confidence", least, type=number, metavar="X")
    command.set_defaults(run=transcribe)


def add_align_arguments(command: ArgumentParser) -> None:
    _add_shared_arguments(command, ("ctm", "phone-ctm", "textgrid", "json", "srt", "vtt", "lhotse"))
    audio = "a file, lhotse's cuts or recordings (.jsonl.gz), or a corpus in any form that `asrkit new` reads"
    command.add_argument("audio", metavar="AUDIO", type=Path, help=audio)
    text = "a text file, the words in quotes, or lhotse's supervisions"
    command.add_argument("text", metavar="TEXT", nargs="?", help=text)
    command.set_defaults(run=align)


def _chosen_format(args: Namespace) -> str:
    """Return the format that --format names, or else the ending of --output, or else the command's first."""
    if args.format:
        return args.format
    name = args.output.name.lower().removesuffix(".gz") if args.output else ""
    ending = name.rpartition(".")[2]
    by_ending = {"txt": "text", "jsonl": "lhotse" if "lhotse" in args.formats else "json"}
    implied = by_ending.get(ending, ending)
    return implied if implied in args.formats else args.formats[0]


def _job(args: Namespace, several: bool, audio: Iterable[Path]) -> Job:
    from asrkit.inference.batch_jobs import Job
    from asrkit.inference.biasing import BiasingRequest
    from asrkit.inference.results import Results

    request = BiasingRequest.of(args.phrases, args.grammar, args.spot, args.min_confidence)
    if args.phrase_scale is not None and not request.boosts:
        raise AsrkitError("--phrase-scale applies to --phrases, or to --spot. Leave it out.")
    inputs = [*audio, *filter(None, (args.lm, args.phrases, args.grammar)), *model_files(args)]
    results = Results(_chosen_format(args), args.output, args.output_dir, several, inputs)
    transcriber = load_transcriber(
        args,
        lm=args.lm,
        lm_scale=args.lm_scale,
        word_penalty=args.word_penalty,
        blank_penalty=args.blank_penalty,
        beam=args.beam,
        vad=args.vad,
        phrase_scale=args.phrase_scale,
    )
    return Job(transcriber, request, args.chunk_ms, args.audio_track, results)


def transcribe(args: Namespace) -> None:
    from asrkit.data.audio.folders import find_recordings
    from asrkit.inference.batch_jobs import transcribe_files, transcribe_pipe

    pipes = [path for path in args.audio if path == Path("-") or path.is_fifo()]
    if pipes:
        path = pipes[0]
        if len(args.audio) > 1:
            raise AsrkitError(
                f"{path} is a pipe, and cannot be given beside files. Run the command for each."
            )
        is_stdin = path == Path("-")
        job = _job(args, False, [Path("/dev/stdin") if is_stdin else path])
        rate = 16000 if args.sampling_rate is None else args.sampling_rate
        opened: Any = nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb")
        with opened as pipe:
            transcribe_pipe(job, pipe, "stdin" if is_stdin else path.stem, rate)
        return
    if args.sampling_rate is not None:
        raise AsrkitError("--sampling-rate is for a pipe. Files say their own rate, so leave it out.")
    files = find_recordings(args.audio)
    several = len(args.audio) > 1 or args.audio[0].is_dir()
    transcribe_files(_job(args, several, files.values()), files)


def _corpus_files(args: Namespace) -> Iterator[Path]:
    """Yield the files within a corpus's folder, but for those named like the results of an earlier `align`."""
    ending = {"lhotse": ".jsonl", "phone-ctm": ".ctm"}.get(_chosen_format(args), f".{_chosen_format(args)}")
    if args.output and args.audio.is_dir():
        yield from (path for path in args.audio.rglob("*") if ending not in path.suffixes)


def align(args: Namespace) -> None:
    from asrkit.data.segments import is_manifest
    from asrkit.inference.batch_jobs import align_corpus, align_manifest
    from asrkit.inference.results import Results

    is_corpus = args.audio.is_dir() or (args.text is None and args.audio.suffix.lower() in _TABLE_ENDINGS)
    several = is_corpus or is_manifest(args.audio)
    text_is_file = bool(args.text) and os.path.isfile(args.text)
    if several and args.audio_track:
        raise AsrkitError(
            "--audio-track is for one file. Leave it out, and each recording's default is read."
        )
    texts = [Path(args.text)] if text_is_file else []
    inputs = itertools.chain([args.audio], texts, model_files(args), _corpus_files(args))
    results = Results(_chosen_format(args), args.output, args.output_dir, several, inputs)
    if is_corpus:
        if args.text:
            raise AsrkitError(f"{args.audio} is a corpus, whose texts lie within it. Leave out TEXT.")
        align_corpus(load_transcriber(args), args.audio, results)
        return
    if several:
        supervisions = Path(args.text) if args.text else None
        align_manifest(load_transcriber(args), args.audio, supervisions, results)
        return

    if args.text is None or results.format == "lhotse":
        raise AsrkitError(
            f"{args.audio} is no manifest (.jsonl.gz), so it needs TEXT, and another format than lhotse."
        )
    if not text_is_file and args.text.lower().endswith((".txt", ".lab")):
        raise AsrkitError(f"{args.text}: there is no such file.")
    text = read_text(Path(args.text)) if text_is_file else args.text
    with results.opened():
        aligned = load_transcriber(args).align(args.audio, text, audio_track=args.audio_track)
        results.write(args.audio.stem, aligned)
