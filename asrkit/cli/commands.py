"""What each subcommand calls."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text

if TYPE_CHECKING:
    from asrkit.inference.transcriber import Transcriber


def demo(args: Namespace) -> None:
    from asrkit.recipe.demo.run import run_demo

    run_demo(args.work_dir, args.num_sentences, args.num_epochs)


def score(args: Namespace) -> None:
    from asrkit.core.atomic import write_lines
    from asrkit.lang.text.normalization import RULES, Normalizer
    from asrkit.scoring.error_rates import read_matched, read_transcripts
    from asrkit.scoring.report import Report
    from asrkit.scoring.report_page import page_lines

    normalize = Normalizer.load(args.lang_dir / RULES) if args.lang_dir else str.split
    speakers = (
        {key: " ".join(name) for key, name in read_transcripts(args.utt2spk).items()} if args.utt2spk else {}
    )
    paths = [args.hyp, *filter(None, [args.other])]
    names = [path.stem.removeprefix("hyp-") for path in paths]
    names = names if len(set(names)) == len(names) else list(map(str, paths))
    reports = [
        Report(name, *read_matched(args.ref, path, normalize), speakers) for name, path in zip(names, paths)
    ]
    for report in reports:
        print(
            report.line(),
            *[report.line("CER")] * args.cer,
            *(report.summary() if args.details else ()),
            sep="\n",
        )
    if args.other:
        print(reports[0].comparison(reports[1]))
    if args.html:
        write_lines(args.html, page_lines(reports[0]))


def export(words: Sequence[str]) -> None:
    from asrkit.core.flags import parse_settings
    from asrkit.inference.loading.trained_model import data_dir_of
    from asrkit.models.encoders.registry import load_plugin
    from asrkit.recipe.export import main as exports

    if {"-h", "--help"} & set(words):
        parse_settings(exports.ExportConfig, ["--help"], {}, None, load_plugin)
    if len(words) < 2 or any(word.startswith("--") for word in words[:2]):
        raise AsrkitError("write the command as: asrkit export EXP OUT [--epoch N] ... See --help.")
    folder, flags = Path(words[0]).expanduser(), words[2:]
    defaults = {"exp_dir": folder}
    if not any(flag.replace("_", "-").startswith("--data-dir") for flag in flags):
        defaults["data_dir"] = data_dir_of(folder)
    exports.export(parse_settings(exports.ExportConfig, flags, defaults, None, load_plugin), Path(words[1]))


def _transcriber(args: Namespace, **more: Any) -> Transcriber:
    from asrkit.inference.transcriber import Transcriber
    from asrkit.models.encoders.registry import load_plugin

    if args.plugin:
        load_plugin(args.plugin)
    return Transcriber(
        args.model, epoch=args.epoch, avg=args.avg, data_dir=args.data_dir, runtime=args.runtime, **more
    )


def _format(args: Namespace) -> str:
    endings = args.output.name.lower().removesuffix(".gz").rpartition(".")[2] if args.output else ""
    implied = {"txt": "text", "jsonl": "lhotse" if "lhotse" in args.formats else "json"}.get(endings, endings)
    return args.format or (implied if implied in args.formats else args.formats[0])


def transcribe(args: Namespace) -> None:
    from asrkit.inference.batch_jobs import Results, audio_files, transcribe_files

    files = audio_files(args.audio)
    several = len(args.audio) > 1 or args.audio[0].is_dir()
    results = Results(
        _format(args), args.output, args.output_dir, several, [*files.values(), *filter(None, [args.lm])]
    )
    settings = {
        name: getattr(args, name) for name in ("lm", "lm_scale", "word_penalty", "blank_penalty", "beam")
    }
    transcribe_files(_transcriber(args, **settings), files, results)


def align(args: Namespace) -> None:
    from asrkit.data.segments import is_manifest
    from asrkit.inference.batch_jobs import Results, align_manifest

    several, in_file = is_manifest(args.audio), bool(args.text) and os.path.isfile(args.text)
    inputs = [args.audio, *([Path(args.text)] if in_file else [])]
    results = Results(_format(args), args.output, args.output_dir, several, inputs)
    if several:
        align_manifest(_transcriber(args), args.audio, Path(args.text) if args.text else None, results)
        return
    if args.text is None or results.format == "lhotse":
        raise AsrkitError(
            f"{args.audio} is no manifest (.jsonl.gz), so it needs TEXT, and another format than lhotse."
        )
    if not in_file and args.text.lower().endswith((".txt", ".lab")):
        raise AsrkitError(f"{args.text}: there is no such file.")
    text = read_text(Path(args.text)) if in_file else args.text
    with results.opened():
        results.write(args.audio.stem, _transcriber(args).align(args.audio, text))
