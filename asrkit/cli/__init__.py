"""The `asrkit` command. Each subcommand is a dataclass of settings with a method `run`.

A subcommand's module is imported only when it is chosen, and imports torch only where it needs it.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from asrkit.core.errors import AsrkitError, reported_errors, suggestion
from asrkit.core.flags import parse_settings
from asrkit.core.plugins import load_plugin
from asrkit.core.progress import log_to_terminal
from asrkit.core.settings import all_settings

__all__ = ["main"]

COMMANDS = {
    "demo": ("asrkit.cli.corpus.DemoCommand", "synthesise a small corpus, then train and decode on it"),
    "new": ("asrkit.cli.corpus.NewCommand", "write a recipe for your own corpus"),
    "check": ("asrkit.cli.corpus.CheckCommand", "report every problem in a corpus, and change nothing"),
    "transcribe": (
        "asrkit.cli.recordings.TranscribeCommand",
        "transcribe audio files, with word times and confidences",
    ),
    "align": ("asrkit.cli.recordings.AlignCommand", "find the times of a known text's words and phones"),
    "segment": (
        "asrkit.cli.recordings.SegmentCommand",
        "cut long recordings with an inexact text into training utterances",
    ),
    "label": (
        "asrkit.cli.recordings.LabelCommand",
        "transcribe audio, and keep the most confident part for training",
    ),
    "score": (
        "asrkit.cli.scoring.ScoreCommand",
        "print the word error rate of HYP against REF, or compare two systems",
    ),
    "runs": (
        "asrkit.scoring.runs.RunsConfig",
        "compare runs: their WERs, the settings that differ, and means over seeds",
    ),
    "export": (
        "asrkit.cli.export.ExportCommand",
        "write a trained model, its graph and its scales to one movable folder",
    ),
}
"""Each subcommand's class, and its line in `asrkit --help`."""


def command_class(name: str) -> Any:
    if name not in COMMANDS:
        raise AsrkitError(
            f'there is no command "{name}".{suggestion(name, COMMANDS) or " See asrkit --help."}'
        )
    module, _, cls = COMMANDS[name][0].rpartition(".")
    return getattr(importlib.import_module(module), cls)


def _overview() -> str:
    lines = ["usage: asrkit COMMAND [--help]", "", "Speech recognition recipes with exact, fast LF-MMI.", ""]
    return "\n".join(lines + [f"  {name:<12}{purpose}" for name, (_, purpose) in COMMANDS.items()])


def main(argv: Sequence[str] | None = None) -> None:
    name, *words = list(sys.argv[1:] if argv is None else argv) or [""]
    if not name:
        sys.exit(_overview())
    if name in ("-h", "--help"):
        print(_overview())
        return
    log_to_terminal(results_only=name in ("transcribe", "align"))
    with reported_errors():
        cls = command_class(name)
        takes_plugins = any(setting.field.name == "plugin" for setting in all_settings(cls))
        parse_settings(
            cls, words, {}, None, load_plugin if takes_plugins else None, command=f"asrkit {name}"
        ).run()
