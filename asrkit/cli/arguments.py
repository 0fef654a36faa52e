"""The subcommands' arguments."""

from __future__ import annotations

import argparse
from pathlib import Path

from asrkit.cli.corpus import add_check_arguments, add_new_arguments
from asrkit.cli.labelling import add_label_arguments, add_segment_arguments
from asrkit.cli.options import count, flag
from asrkit.cli.recordings import add_align_arguments, add_transcribe_arguments


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("asrkit", description="Speech recognition recipes with exact, fast LF-MMI.")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)

    def add(name: str, help: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=help, description=f"{help[0].upper()}{help[1:]}.", allow_abbrev=False
        )

    demo = add("demo", "synthesise a small corpus, then train and decode on it")
    flag(demo, "work-dir", "default: %(default)s", type=Path, default=Path("asrkit-demo"))
    flag(demo, "num-sentences", "to train on; default: %(default)s", type=count, default=1000)
    flag(demo, "num-epochs", "default: %(default)s", type=count, default=10)

    add_new_arguments(add("new", "write a recipe for your own corpus"))
    add_check_arguments(add("check", "report every problem in a corpus, and change nothing"))

    add_transcribe_arguments(add("transcribe", "transcribe audio files, with word times and confidences"))
    add_align_arguments(add("align", "find the times of a known text's words and phones"))
    add_segment_arguments(add("segment", "cut long recordings with a loose text into training utterances"))
    add_label_arguments(
        add("label", "transcribe audio without text, and keep the most confident part for training")
    )

    score = add("score", "print the word error rate of HYP against REF, or compare two systems")
    score.add_argument(
        "ref",
        metavar="REF",
        type=Path,
        help="what was said, as lines of ID WORD WORD ..., or NIST's trn or STM",
    )
    score.add_argument("hyp", metavar="HYP", type=Path, help="what was recognised, in such a form or as CTM")
    score.add_argument(
        "other", metavar="HYP2", type=Path, nargs="?", help="a second system, for a paired test"
    )
    flag(score, "normalize", "ignore case, punctuation and how numbers are written", action="store_true")
    flag(score, "language", "in which --normalize reads numbers; default: the text's, or en", metavar="CODE")
    flag(score, "lang-dir", "normalise all by this lang_*/ folder's rules", type=Path, metavar="DIR")
    flag(score, "cer", "also print the character error rate", action="store_true")
    flag(score, "details", "also print intervals, speakers and the commonest confusions", action="store_true")
    flag(score, "utt2spk", "lines of: ID SPEAKER", type=Path, metavar="FILE")
    flag(score, "html", "write the errors to this page", type=Path, metavar="FILE")

    add("export", "write a trained model, its graph and its scales to one movable folder")
    return top
