"""The `asrkit` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from asrkit.core.errors import reported_errors

__all__ = ["main"]


def _demo(args: argparse.Namespace) -> None:
    from asrkit.recipe.demo.run import run_demo

    run_demo(args.work_dir, args.num_sentences, args.num_epochs)


def _score(args: argparse.Namespace) -> None:
    from asrkit.decoding.scoring import score_files
    from asrkit.lang.normalization import RULES, Normalizer

    normalize = Normalizer.load(args.lang_dir / RULES) if args.lang_dir else str.split
    print(score_files(args.ref, args.hyp, normalize).line(args.hyp.stem.removeprefix("hyp-")))


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10_000:
        raise argparse.ArgumentTypeError(f'must be a whole number from 1 to 10000, not "{text}"')
    return int(text)


def _spellings(flag: str) -> tuple[str, str]:
    return f"--{flag}", f"--{flag.replace('-', '_')}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "asrkit", description="Speech recognition recipes with exact, fast LF-MMI."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    demo = commands.add_parser(
        "demo", help="synthesise a small corpus, then train and decode on it", allow_abbrev=False
    )
    demo.add_argument(
        *_spellings("work-dir"), type=Path, default=Path("asrkit-demo"), help="default: %(default)s"
    )
    demo.add_argument(
        *_spellings("num-sentences"), type=_count, default=1000, help="to train on; default: %(default)s"
    )
    demo.add_argument(*_spellings("num-epochs"), type=_count, default=10, help="default: %(default)s")
    demo.set_defaults(run=_demo)

    score = commands.add_parser(
        "score", help="print the word error rate of HYP against REF", allow_abbrev=False
    )
    score.add_argument("ref", metavar="REF", type=Path, help="what was said, as lines of: ID WORD WORD ...")
    score.add_argument("hyp", metavar="HYP", type=Path, help="what was recognised, in the same form")
    score.add_argument(
        *_spellings("lang-dir"), type=Path, help="normalise both by this lang_*/ folder's rules"
    )
    score.set_defaults(run=_score)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    from asrkit.core.progress import log_to_terminal

    log_to_terminal()
    with reported_errors():
        args.run(args)
