"""`asrkit new` and `asrkit check`: their arguments, and what they print."""

from __future__ import annotations

import sys
import tempfile
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from asrkit.cli.options import count, flag, positive
from asrkit.core.errors import AsrkitError

if TYPE_CHECKING:
    from asrkit.corpus.checking.check import ImportConfig

_CORPUS = (
    "a folder of audio and text, a table, JSON, Parquet, tar shards, a Kaldi directory or lhotse's manifests"
)


def _add_corpus_arguments(command: ArgumentParser) -> None:
    flag(command, "lexicon", "pronunciations, as lines of: WORD PHONE PHONE ...", type=Path, metavar="FILE")
    flag(command, "lm-text", "the word LM's text", type=Path, metavar="FILE")
    flag(command, "lm-arpa", "the word LM", type=Path, metavar="FILE")
    columns = "what a table's columns are, by name or number, such as audio=path,text=3,speaker=none,unit=ms"
    flag(command, "columns", columns, metavar="ROLE=COLUMN,...")
    flag(
        command, "tiers", "the tiers of a TextGrid that are speech; * stands for any text", metavar="NAME,..."
    )
    flag(command, "language", "read only this language's subtitles, folders or rows", metavar="CODE")
    flag(command, "lhotse-corpus", "let lhotse prepare PATH as the corpus of this name", metavar="NAME")
    flag(command, "allow-commands", "run the commands in a wav.scp or a manifest", action="store_true")
    flag(command, "speaker-pattern", "its group is the speaker in an audio file's path", metavar="REGEX")
    flag(command, "max-seconds", "leave out longer utterances; default: 120", type=positive, metavar="X")
    empty = "which utterances without words are kept, as silence or noise; default: marked, as by [noise]"
    flag(command, "empty-texts", empty, choices=("marked", "keep", "drop"))


def add_new_arguments(command: ArgumentParser) -> None:
    command.add_argument("folder", metavar="FOLDER", type=Path, help="where the recipe goes")
    several = f"{_CORPUS}; repeat it for several corpora"
    flag(command, "from", several, type=Path, metavar="PATH", dest="corpora", action="append", required=True)
    _add_corpus_arguments(command)
    flag(command, "tokens", "char, bpe_N or phone; by default chosen from the data")
    flag(command, "bpe-model", "a sentencepiece model whose pieces are the tokens", type=Path, metavar="FILE")
    models = "a checkpoint, export or Hugging Face model to fine-tune"
    flag(command, "init-from", models, type=Path, metavar="MODEL")
    unlabelled = "audio without text; rounds.sh then labels it and trains on it, in rounds"
    flag(command, "unlabelled", unlabelled, type=Path, metavar="DIR")
    flag(
        command,
        "labelled",
        "what `asrkit label` wrote, to train on beside the corpus",
        type=Path,
        metavar="DIR",
    )
    command.set_defaults(run=new)


def add_check_arguments(command: ArgumentParser) -> None:
    command.add_argument("corpora", metavar="PATH", type=Path, nargs="+", help=_CORPUS)
    _add_corpus_arguments(command)
    rules = "the text rules; by default chosen from the data"
    flag(command, "normalization", rules, type=Path, metavar="FILE")
    flag(command, "model", "rank the transcripts by this export, exp/ folder or Hugging Face model")
    flag(command, "worst", "with --model, show this many; default: 4%% of all", type=count, metavar="N")
    plugin = "a Python file that registers the model's encoder; may be repeated"
    flag(command, "plugin", plugin, type=Path, metavar="FILE", action="append", default=[])
    outputs = "write the report, histograms.png and the ranking here"
    flag(command, "output-dir", outputs, type=Path, metavar="DIR")
    command.set_defaults(run=check)


def _import_config(args: Namespace) -> ImportConfig:
    from asrkit.corpus.checking.check import ImportConfig

    return ImportConfig(
        lhotse_corpus=args.lhotse_corpus,
        allow_commands=args.allow_commands,
        speaker_pattern=args.speaker_pattern,
        max_seconds=args.max_seconds or ImportConfig.max_seconds,
        columns=args.columns,
        tiers=args.tiers,
        language=args.language,
        empty_texts=args.empty_texts or ImportConfig.empty_texts,
    )


def _word_lm(args: Namespace) -> Path | None:
    if args.lm_text and args.lm_arpa:
        raise AsrkitError("--lm-text and --lm-arpa both give the word LM. Keep one.")
    return args.lm_text or args.lm_arpa


def new(args: Namespace) -> None:
    from asrkit.recipe.new.main import Inputs, new_recipe

    inputs = Inputs(
        corpora=args.corpora,
        importing=_import_config(args),
        lexicon=args.lexicon,
        lm=_word_lm(args),
        tokens=args.tokens,
        init_from=args.init_from,
        unlabelled=args.unlabelled,
        labelled=args.labelled,
        bpe_model=args.bpe_model,
    )
    new_recipe(args.folder, inputs)


def check(args: Namespace) -> None:
    """Print the report, and end with status 1 if anything is left out."""
    from asrkit.core.locking import locked_folder
    from asrkit.corpus.checking.check import check_corpus
    from asrkit.corpus.checking.problems import LEFT_OUT
    from asrkit.corpus.checking.report import report_folder, report_lines, write_report
    from asrkit.lang.text.normalization import Normalizer

    config = _import_config(args)
    lm = _word_lm(args)
    normalizer = Normalizer.load(args.normalization) if args.normalization else None
    fit = None
    if args.model:
        from asrkit.core.plugins import load_plugin
        from asrkit.recipe.new.transcript_fit import TranscriptFit

        for plugin in args.plugin:
            load_plugin(plugin)
        fit = TranscriptFit(args.model)

    with ExitStack() as stack:
        output = None
        if args.output_dir:
            output = report_folder(args.output_dir, "--output-dir")
            stack.enter_context(locked_folder(args.output_dir, "--output-dir"))
        work = stack.enter_context(tempfile.TemporaryDirectory())
        inventory = check_corpus(args.corpora, config, Path(work), normalizer, args.lexicon, lm)
        lines = write_report(inventory, output) if output else report_lines(inventory)
        for line in lines:
            print(line)
        if fit:
            for line in fit.ranking(inventory, args.worst, output):
                print(line)
    if inventory.problems.total(LEFT_OUT):
        sys.exit(1)
