"""What each subcommand calls."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError


def demo(args: Namespace) -> None:
    from asrkit.recipe.demo.run import run_demo

    run_demo(args.work_dir, args.num_sentences, args.num_epochs)


def score(args: Namespace) -> None:
    from asrkit.core.atomic import write_lines
    from asrkit.core.outputs import check_output_file
    from asrkit.lang.text.normalization import RULES, Normalizer
    from asrkit.scoring.error_rates import read_transcripts
    from asrkit.scoring.lenient import lenient_normalizer, warn_of_case_and_punctuation
    from asrkit.scoring.matching import Normalize, match
    from asrkit.scoring.report import Report
    from asrkit.scoring.report_page import page_lines
    from asrkit.scoring.transcript_files import read_transcript_file

    if args.language and not args.normalize:
        raise AsrkitError("--language says how --normalize reads numbers. Give --normalize too.")
    rules_path = args.lang_dir / RULES if args.lang_dir else None
    if args.html:
        inputs = [args.ref, args.hyp, args.other, args.utt2spk, rules_path]
        check_output_file(args.html, "--html", filter(None, inputs))
    speakers = {}
    if args.utt2spk:
        speakers = {key: " ".join(name) for key, name in read_transcripts(args.utt2spk).items()}
    paths = [args.hyp, args.other] if args.other else [args.hyp]
    names = [path.stem.removeprefix("hyp-") for path in paths]
    if len(set(names)) < len(names):
        names = [str(path) for path in paths]
    ref, *hyps = map(read_transcript_file, [args.ref, *paths])
    rules = Normalizer.load(rules_path) if rules_path else None
    normalize: Normalize = rules or str.split
    if args.normalize:
        normalize = lenient_normalizer([ref, *hyps], rules, args.language)

    reports = []
    for name, hyp in zip(names, hyps):
        matched = match(ref, hyp, normalize)
        reports.append(Report(name, matched.refs, matched.hyps, matched.speakers | speakers))
    if reports[0].counts.keys() != reports[-1].counts.keys():
        raise AsrkitError(f"only one of {args.hyp} and {args.other} has times. Give both in one format.")
    for report in reports:
        if not (rules or args.normalize):
            warn_of_case_and_punctuation(report)
        print(report.line())
        if args.cer:
            print(report.line("CER"))
        if args.details:
            print(*report.summary(), sep="\n")
    if args.other:
        print(reports[0].comparison(reports[1]))
    if args.html:
        write_lines(args.html, page_lines(args.html.parent, reports[0], reports[1] if args.other else None))


def export(words: Sequence[str]) -> None:
    from asrkit.core.flags import parse_settings
    from asrkit.core.plugins import load_plugin
    from asrkit.recipe.export import main as exports

    if {"-h", "--help"} & set(words):
        parse_settings(exports.ExportConfig, ["--help"], {}, None, load_plugin)
    if len(words) < 2 or any(word.startswith("--") for word in words[:2]):
        raise AsrkitError("write the command as: asrkit export EXP OUT [--epoch N] ... See --help.")
    exp_dir, out, *flags = words
    defaults = {"exp_dir": Path(exp_dir).expanduser()}
    config = parse_settings(exports.ExportConfig, flags, defaults, None, load_plugin)
    exports.export(config, Path(out).expanduser())
