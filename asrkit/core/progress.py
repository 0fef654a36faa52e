"""Progress bars and messages on the terminal."""

from __future__ import annotations

import io
import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(
    items: Iterable[Any] | None, name: str, total: int | None = None, unit: str = "", **options: Any
) -> Any:
    """Return a bar that clears itself. Into a file it writes rarely, and only for work that lasts."""
    patience = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        items,
        name,
        total,
        leave=False,
        unit=f" {unit}".rstrip(),
        mininterval=patience,
        delay=patience,
        **options,
    )


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        with tqdm.external_write_mode(stream):
            print("warning: " * warning + record.getMessage(), file=stream, flush=True)


def log_to_terminal() -> None:
    """Show asrkit's messages, from level INFO, without breaking a progress bar."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a letter must not end the program
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("asrkit")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    if not any(isinstance(handler, _Terminal) for handler in logger.handlers):
        logger.addHandler(_Terminal(logging.INFO))
