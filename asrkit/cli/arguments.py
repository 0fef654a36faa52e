"""The subcommands' arguments."""

from __future__ import annotations

import argparse
from pathlib import Path

from asrkit.cli.corpus import add_check_arguments, add_new_arguments
from asrkit.cli.options import count as _count
from asrkit.cli.options import flag as _flag
from asrkit.cli.options import number as _number
from asrkit.cli.options import positive as _positive


def _model_arguments(command: argparse.ArgumentParser, formats: tuple[str, ...]) -> None:
    command.add_argument(
        "model", metavar="MODEL", help="an export, an exp/ folder or a Hugging Face CTC model"
    )
    _flag(command, "format", "default: by --output's ending, else the first", choices=formats, type=str.lower)
    _flag(command, "output", "write to this file, not to standard output", type=Path, metavar="FILE")
    _flag(command, "output-dir", "write one file a recording into this folder", type=Path, metavar="DIR")
    _flag(command, "epoch", "of an exp/ folder: a number, best or last (the default)")
    _flag(
        command, "avg", "average this many epochs, ending with that one", type=_count, default=1, metavar="N"
    )
    _flag(
        command, "data-dir", "what an exp/ folder was trained on, if that has moved", type=Path, metavar="DIR"
    )
    _flag(command, "runtime", "for an export", choices=("torch", "onnx", "onnx-int8"), default="torch")
    _flag(command, "plugin", "the Python file that registers the model's encoder", type=Path, metavar="FILE")
    command.set_defaults(formats=formats)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("asrkit", description="Speech recognition recipes with exact, fast LF-MMI.")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)

    def add(name: str, help: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=help, description=f"{help[0].upper()}{help[1:]}.", allow_abbrev=False
        )

    demo = add("demo", "synthesise a small corpus, then train and decode on it")
    _flag(demo, "work-dir", "default: %(default)s", type=Path, default=Path("asrkit-demo"))
    _flag(demo, "num-sentences", "to train on; default: %(default)s", type=_count, default=1000)
    _flag(demo, "num-epochs", "default: %(default)s", type=_count, default=10)

    add_new_arguments(add("new", "write a recipe for your own corpus"))
    add_check_arguments(add("check", "report every problem in a corpus, and change nothing"))

    transcribe = add("transcribe", "transcribe audio files, with word times and confidences")
    _model_arguments(transcribe, ("text", "json", "ctm", "srt", "vtt", "textgrid"))
    transcribe.add_argument("audio", metavar="AUDIO", nargs="+", type=Path, help="files, or folders of them")
    _flag(
        transcribe,
        "lm",
        "an ARPA file or plain text, in place of the model's own LM",
        type=Path,
        metavar="FILE",
    )
    _flag(transcribe, "lm-scale", "the factor on the LM's log probabilities", type=_number, metavar="X")
    _flag(transcribe, "word-penalty", "taken from the score for every word", type=_number, metavar="X")
    _flag(transcribe, "blank-penalty", "taken from blank on every frame", type=_number, metavar="X")
    _flag(transcribe, "beam", "drop paths this far below the best", type=_positive, metavar="X")

    align = add("align", "find the times of a known text's words and phones")
    _model_arguments(align, ("ctm", "phone-ctm", "textgrid", "json", "srt", "vtt", "lhotse"))
    align.add_argument(
        "audio", metavar="AUDIO", type=Path, help="a file, or lhotse's cuts or recordings (.jsonl.gz)"
    )
    align.add_argument(
        "text", metavar="TEXT", nargs="?", help="a text file, the words in quotes, or lhotse's supervisions"
    )

    score = add("score", "print the word error rate of HYP against REF, or compare two systems")
    score.add_argument("ref", metavar="REF", type=Path, help="what was said, as lines of: ID WORD WORD ...")
    score.add_argument("hyp", metavar="HYP", type=Path, help="what was recognised, in the same form")
    score.add_argument(
        "other", metavar="HYP2", type=Path, nargs="?", help="a second system, for a paired test"
    )
    _flag(score, "lang-dir", "normalise all by this lang_*/ folder's rules", type=Path, metavar="DIR")
    _flag(score, "cer", "also print the character error rate", action="store_true")
    _flag(
        score, "details", "also print intervals, speakers and the commonest confusions", action="store_true"
    )
    _flag(score, "utt2spk", "lines of: ID SPEAKER", type=Path, metavar="FILE")
    _flag(score, "html", "write HYP's errors to this page", type=Path, metavar="FILE")

    add("export", "write a trained model, its graph and its scales to one movable folder")
    return top
