"""The `asrkit` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from asrkit.cli.arguments import parser
from asrkit.core.errors import reported_errors

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    # export's flags are decode.py's, and are read as those are.
    args = None if words[:1] == ["export"] else parser().parse_args(words)
    from asrkit.cli import commands
    from asrkit.core.progress import log_to_terminal

    log_to_terminal(results_only=args is not None and args.command in ("transcribe", "align"))
    with reported_errors():
        if args is None:
            commands.export(words[1:])
        elif "run" in args:
            args.run(args)
        else:
            getattr(commands, args.command)(args)
