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
    """Return a tqdm bar that clears itself. If stderr is not a terminal, it updates only every 30 seconds."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        items,
        name,
        total,
        leave=False,
        unit=f" {unit}".rstrip(),
        mininterval=interval,
        delay=interval,
        **options,
    )


class _Terminal(logging.Handler):
    results_only = False

    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "warning: ", logging.ERROR: "error: "}.get(record.levelno, "")
        stream = sys.stderr if prefix or self.results_only else sys.stdout
        with tqdm.external_write_mode(stream):
            print(prefix + record.getMessage(), file=stream, flush=True)


def log_to_terminal(results_only: bool = False) -> None:
    """Show asrkit's messages, from level INFO, without breaking a progress bar.

    With `results_only`, all messages go to stderr, and stdout is set to UTF-8 for the command's results.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a character that the terminal lacks must not raise
        sys.stdout.reconfigure(encoding="utf-8" if results_only else None, errors="backslashreplace")
    handler = _Terminal(logging.INFO)
    handler.results_only = results_only
    logger = logging.getLogger("asrkit")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    others = [other for other in logger.handlers if not isinstance(other, _Terminal)]
    logger.handlers = [*others, handler]


def readable_size(size: float) -> str:
    """Format a number of bytes as MB or GB.

    >>> readable_size(6_387_309_499), readable_size(5e6)
    ('6.4 GB', '5.0 MB')
    """
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
