"""The lines of a corpus's text files, where one bad line must not cost the others."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError, machine_failure
from asrkit.core.textfile import read_lines
from asrkit.corpus.importers.clips import Report

_DISK_ERRORS = (errno.EIO, errno.ESTALE)


class Line(NamedTuple):
    number: int
    text: str
    fault: str = ""
    """Why the line cannot be read. It then has no text."""


def raise_if_machine_failure(error: BaseException) -> None:
    """Raise `error` if it says that space, memory or permission is lacking, which is no fault of the data."""
    if machine_failure(error):
        raise error
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        raise error


def require_access(path: Path) -> None:
    """Raise OSError if the machine will not let the file be read, before a reader can blame its content."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise_if_machine_failure(error)


def all_lines(path: Path) -> Iterator[Line]:
    """Yield every line in order, also the blank ones and those that are not text."""
    require_access(path)
    faulty: list[Line] = []
    for number, text in read_lines(path, lambda number, cause: faulty.append(Line(number, "", cause))):
        yield from faulty
        faulty.clear()
        yield Line(number, text)
    yield from faulty


def filled_lines(path: Path) -> Iterator[Line]:
    """Yield the lines that are not blank."""
    return (line for line in all_lines(path) if line.fault or line.text.strip())


def readable_lines(path: Path, report: Report) -> Iterator[Line]:
    """Yield the lines that are not blank, and report those that are not text."""
    for line in filled_lines(path):
        if line.fault:
            report("unreadable line", f"{path}:{line.number}", line.fault)
        else:
            yield line


def place_and_cause(path: Path, error: AsrkitError) -> tuple[str, str]:
    """Return the two parts of an error about a file.

    >>> place_and_cause(Path("a: b.txt"), AsrkitError("a: b.txt:3: it is bad: very"))
    ('a: b.txt:3', 'it is bad: very')
    """
    message = str(error)
    if not message.startswith(str(path)):
        return str(path), message
    position, _, cause = message.removeprefix(str(path)).partition(": ")
    return f"{path}{position}", cause


def report_unreadable(path: Path, error: AsrkitError, report: Report) -> None:
    report("unreadable line", *place_and_cause(path, error))
