"""Reading text files as people save them: any line ending, byte-order mark, Unicode normal form or gzip."""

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
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from asrkit.core.errors import AsrkitError

_GZIP_SIGNATURE = b"\x1f\x8b"
_END_OF_FILE_MARK = "\x1a"
LONGEST_LINE = 2**24
"""In characters. A manifest's line for an hour of audio with its alignment has about a million."""
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_TEXT = "this is not UTF-8 or UTF-16 text. Save the file as UTF-8."
_TOO_LONG = f"the line has over {LONGEST_LINE:,} characters. Break it up."


def _encoding(head: bytes) -> str:
    """Return the encoding that a file's first four bytes show, by a byte-order mark or by UTF-16's zero bytes.

    Neither can begin UTF-8 text, so this is no guess. charset-normalizer guesses, and takes short files for Chinese.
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


@contextmanager
def _open_text(path: Path, lines_read: Callable[[], int]) -> Iterator[TextIO]:
    """Open `path`, and report errors in decoding it with their line. It is never rewound, so it may be a pipe."""
    with ExitStack() as stack:
        try:
            stream: Any = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise AsrkitError(f"{path}: {error.strerror}. Give the path of a readable file.") from None
        try:
            if stream.peek(2).startswith(_GZIP_SIGNATURE):
                stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
            # Invalid bytes become lone surrogates, so that `_fault` can name their line.
            yield io.TextIOWrapper(stream, _encoding(stream.peek(4)[:4]), errors="surrogateescape")
        except UnicodeError:
            raise AsrkitError(f"{path}:{max(lines_read(), 1)}: {_NOT_TEXT}") from None
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise AsrkitError(
                f"{path}:{lines_read() + 1}: the gzip data is damaged or cut short. Copy or download the file again."
            ) from None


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
    """Yield the number of each line and its text, in Unicode's NFC form and without the line ending.

    A line that is not text is an error. With `skipping`, it is skipped, and `skipping(number, cause)` is called.
    """
    number = 0
    with _open_text(path, lambda: number) as text:
        for number, line in enumerate(iter(functools.partial(text.readline, LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise AsrkitError(f"{path}:{number}: {_TOO_LONG}")
            fault = _fault(line)
            if fault is None:
                yield number, _clean(line)
            elif skipping:
                skipping(number, fault)
            else:
                raise AsrkitError(f"{path}:{number}: {fault}")


def read_blocks(path: Path, size: int, skipping: Callable[[int, str], None]) -> Iterator[tuple[int, str]]:
    """Yield the text of `read_lines` in blocks of about `size` characters, each with its first line's number.

    A block is whole lines joined by newlines. A line that is not text is reported to `skipping`, and left empty.
    """
    lines_read = 0
    with _open_text(path, lambda: lines_read) as text:
        while block := text.read(size):
            rest_of_line = text.readline(LONGEST_LINE + 1)
            block = (block + rest_of_line).removesuffix("\n")
            num_lines = block.count("\n") + 1
            if len(rest_of_line) > LONGEST_LINE:
                raise AsrkitError(f"{path}:{lines_read + num_lines}: {_TOO_LONG}")
            if _fault(block):
                lines = block.split("\n")
                for index, line in enumerate(lines):
                    if fault := _fault(line):
                        skipping(lines_read + index + 1, fault)
                        lines[index] = ""
                block = "\n".join(lines)
            yield lines_read + 1, _clean(block)
            lines_read += num_lines


def read_fields(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each line that is not blank, and its fields, split at any white space."""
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
