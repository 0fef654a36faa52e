"""Reading text files as people save them: any line ending, byte-order mark, normal form or gzip."""

from __future__ import annotations

import codecs
import functools
import gzip
import io
import json
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asrkit.core.errors import AsrkitError

_GZIP_SIGN = b"\x1f\x8b"
_END_OF_FILE_MARK = "\x1a"
LONGEST_LINE = 2**24
"""Characters. A manifest's line for an hour with its alignment has about a million."""
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_TEXT = "this is not UTF-8 or UTF-16 text. Save the file as UTF-8."


@contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    """Yield a stream that can `peek`. The file is opened once and never rewound, so it may be a pipe."""
    try:
        stream = path.open("rb")
    except OSError as error:
        raise AsrkitError(f"{path}: {error.strerror}. Give the path of a readable file.") from None
    with stream:
        if stream.peek(2).startswith(_GZIP_SIGN):
            with gzip.GzipFile(fileobj=stream) as unpacked:
                yield unpacked
        else:
            yield stream


def _encoding(head: bytes) -> str:
    """Return the encoding that a file's first four bytes show: by a byte-order mark, or by UTF-16's zeros.

    charset-normalizer would guess from the whole text, but it takes short files for Chinese without a word.
    """
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(head) >= 4 and head[1] == head[3] == 0 and head[0]:
        return "utf-16-le"
    if len(head) >= 4 and head[0] == head[2] == 0 and head[1]:
        return "utf-16-be"
    return "utf-8"


def _fault(line: str) -> str | None:
    """Return why `line` is not text, or None if it is."""
    if not line.isascii() and _SURROGATE.search(line):
        return _NOT_TEXT
    if "\0" in line:
        return "the line holds a NUL byte. Remove it, or give a text file."
    return None


def _clean(line: str) -> str:
    line = line.rstrip("\n" + _END_OF_FILE_MARK)
    if line.isascii():
        return line
    # Files joined by `cat` carry byte-order marks in the middle.
    return unicodedata.normalize("NFC", line.replace("\ufeff", ""))


def read_lines(path: Path, skipping: Callable[[int, str], None] | None = None) -> Iterator[tuple[int, str]]:
    """Yield every line with its number, in Unicode's composed form and without its line ending.

    A line that is not text is an error; or with `skipping`, that is told its number and the cause.
    """
    number = 0
    try:
        with _open_bytes(path) as stream:
            # Bad bytes become lone surrogates, so that the error can name their line.
            text = io.TextIOWrapper(stream, _encoding(stream.peek(4)[:4]), errors="surrogateescape")
            read_line = functools.partial(text.readline, LONGEST_LINE + 1)
            for number, line in enumerate(iter(read_line, ""), 1):
                if len(line) > LONGEST_LINE:
                    raise AsrkitError(
                        f"{path}:{number}: the line has over {LONGEST_LINE:,} characters. Break it up."
                    )
                fault = _fault(line)
                if fault is None:
                    yield number, _clean(line)
                elif skipping:
                    skipping(number, fault)
                else:
                    raise AsrkitError(f"{path}:{number}: {fault}")
    except UnicodeError:
        raise AsrkitError(f"{path}:{max(number, 1)}: {_NOT_TEXT}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise AsrkitError(
            f"{path}:{number + 1}: the gzip data is damaged or cut short. Copy or download the file again."
        ) from None


def read_fields(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the fields, split at any white space, of every line that has some."""
    for number, line in read_lines(path):
        fields = line.split()
        if fields:
            yield number, fields


def read_text(path: Path) -> str:
    return "\n".join(line for _, line in read_lines(path))


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise AsrkitError(f"{path}:{error.lineno}: {error.msg}. Repair or delete the file.") from None
