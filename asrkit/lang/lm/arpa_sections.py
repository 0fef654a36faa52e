"""The text of an ARPA file: its header, and the n-grams of each section, a block of lines at a time."""

from __future__ import annotations

import itertools
import logging
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines
from asrkit.lang.bad_lines import BadLines
from asrkit.lang.lm.arpa_parser import HIGHEST_LOG_PROB, WordTable, parse_lines

LONGEST_NGRAM = 16
DATA_MARK = "\\data\\"
END_MARK = "\\end\\"
_BLOCK_LINES = 2**16
_log = logging.getLogger(__name__)


def refuse_other_forms(path: Path) -> None:
    """Raise an error for a folder or a KenLM binary, which people give in place of an LM's file."""
    if path.is_dir():
        inside = sorted(path.glob("*.arpa*"))
        wanted = inside[0] if inside else "the LM's ARPA file or its text"
        raise AsrkitError(f"{path} is a folder. Give {wanted}.")
    if path.is_file():
        with path.open("rb") as stream:
            if stream.read(7) == b"mmap lm":
                raise AsrkitError(
                    f"{path}: this is a KenLM binary. Give the ARPA file that it was built from."
                )


def _parse_numbers(fields: list[str], length: int) -> tuple[float, float] | None:
    """Return the log probability and the back-off weight of an n-gram's line, or None if it is malformed."""
    if len(fields) not in (length + 1, length + 2):
        return None
    try:
        log_prob = float(fields[0])
        backoff = float(fields[-1]) if len(fields) == length + 2 else 0.0
    except ValueError:
        return None
    if log_prob < HIGHEST_LOG_PROB and backoff < math.inf:
        return log_prob, backoff
    return None


class ArpaSections:
    """An open ARPA file. Read `unigrams`, then `longer_ngrams` for as long as `next_section` finds one.

    Numbers are as the file has them, in base 10.
    """

    def __init__(self, path: Path) -> None:
        refuse_other_forms(path)
        self.promised: dict[int, int] = {}
        """The header's count for each length."""
        self.length = 0
        """That of the n-grams in the present section."""
        self._path = path
        self._undecodable = BadLines(path)
        self._lines: Iterator[tuple[int, str]] = read_lines(path, self._undecodable.add)
        self._last_number = 0
        self._title = ""
        """The line that ended the header or the last section."""
        self._skip_to_header()
        self._read_header()
        if not self.next_section():
            raise AsrkitError(f"{path}: the model has no n-grams. Estimate it again.")

    def _skip_to_header(self) -> None:
        for number, line in self._lines:
            self._last_number = number
            fields = line.split()
            if fields == [DATA_MARK]:
                return
            if fields and fields[0] in ("iARPA", "qARPA"):
                raise AsrkitError(
                    f"{self._path}:{number}: this is IRSTLM's {fields[0]}, whose numbers are not ARPA's. "
                    "Convert it with: compile-lm --text=yes IN OUT"
                )
        raise AsrkitError(
            f"{self._path}: there is no {DATA_MARK} line, so this is not an ARPA file. "
            "Give plain text as --lm-text."
        )

    def _fields_until_title(self) -> Iterator[tuple[int, list[str]]]:
        for number, line in self._lines:
            fields = line.split()
            if self._is_title(number, fields):
                return
            if fields:
                yield number, fields
        raise self._cut_short()

    def _is_title(self, number: int, fields: list[str]) -> bool:
        if not fields:
            return False
        self._last_number = number
        if not fields[0].startswith("\\"):
            return False
        self._title = " ".join(fields)
        return True

    def _cut_short(self) -> AsrkitError:
        return AsrkitError(
            f"{self._path}:{self._last_number}: the file stops before {END_MARK}. Copy or download it again."
        )

    def _unexpected(self, expected: str, found: str) -> AsrkitError:
        return AsrkitError(
            f'{self._path}:{self._last_number}: expected {expected} but found "{found}". Correct the line.'
        )

    def _read_header(self) -> None:
        for _, fields in self._fields_until_title():
            count = re.fullmatch(r"ngram(\d+)=(\d+)", "".join(fields).lower())
            if not count:
                raise self._unexpected("\\1-grams:" if self.promised else "ngram 1=COUNT", " ".join(fields))
            self._refuse_length(int(count[1]))
            self.promised[int(count[1])] = int(count[2])

    def _refuse_length(self, length: int) -> None:
        if length > LONGEST_NGRAM:
            raise AsrkitError(
                f"{self._path}:{self._last_number}: the order is above {LONGEST_NGRAM}. "
                "Estimate a shorter model."
            )

    def next_section(self) -> bool:
        """Go on to the n-grams of the next length, and return whether there are any."""
        title = self._title.replace(" ", "").lower()
        if title == END_MARK:
            for length in self.promised:
                if length > self.length:
                    self._compare_with_header(length, 0)
            self._undecodable.report(good=self._last_number - self._undecodable.count)
            return False
        self.length += 1
        expected = f"\\{self.length}-grams:"
        if title != expected:
            raise self._unexpected(expected if self.length in self.promised else END_MARK, self._title)
        self._refuse_length(self.length)
        return True

    def _compare_with_header(self, length: int, found: int) -> None:
        """Warn of a wrong count. A file that was cut short is told by its missing end, not by this."""
        promised = self.promised.get(length, 0)
        if not found <= promised <= found + self._undecodable.count:
            _log.warning(
                f"{self._path}:{self._last_number}: the header promises {promised:,} {length}-grams, "
                f"but there are {found:,}. Those that are there are used."
            )

    def _end_section(self, bad: BadLines, good: int) -> None:
        self._undecodable.refuse_if_many(good=sum(self.promised.values()) + good)
        bad.report(good)
        self._compare_with_header(self.length, good + bad.count)

    def _malformed(self, fields: list[str]) -> str:
        form = " ".join(["LOG10-PROBABILITY", *["WORD"] * self.length, "[BACK-OFF]"])
        return f'cannot read "{" ".join(fields)}". Write a {self.length}-gram as: {form}'

    def unigrams(self) -> Iterator[tuple[str, float, float]]:
        """Yield each word with its log probability and back-off weight."""
        bad = BadLines(self._path)
        good = 0
        for number, fields in self._fields_until_title():
            numbers = _parse_numbers(fields, 1)
            if numbers is None:
                bad.add(number, self._malformed(fields))
                continue
            good += 1
            yield fields[1], *numbers
        self._end_section(bad, good)

    def longer_ngrams(
        self, ids: Mapping[str, int], table: WordTable
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of word ids, [n-grams, length], with their two numbers, [n-grams, 2]."""
        bad = BadLines(self._path)
        good = 0
        self._title = ""
        while not self._title:
            block = list(itertools.islice(self._lines, _BLOCK_LINES))
            if not block:
                raise self._cut_short()
            words, values = self._parse_block(block, ids, table, bad)
            good += len(words)
            if bad.count > _BLOCK_LINES // 2:
                bad.refuse_if_many(good)
            yield words, values
        self._end_section(bad, good)

    def _parse_block(
        self, block: list[tuple[int, str]], ids: Mapping[str, int], table: WordTable, bad: BadLines
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the block's n-grams. If the section ends in it, the lines that follow are put back."""
        lines = [line for _, line in block]
        text = np.frombuffer(("\n".join(lines) + "\n").encode(), np.uint8)
        first_byte = np.append(0, np.flatnonzero(text == ord("\n")) + 1)
        words = np.empty((len(block), self.length), np.int32)
        values = np.full((len(block), 2), np.nan)

        index = 0
        while index < len(block):
            stopped_at = parse_lines(text, first_byte, index, table, words, values)
            if stopped_at > index:
                self._last_number = block[stopped_at - 1][0]
            if stopped_at == len(block):
                break
            index = stopped_at + 1
            number, line = block[stopped_at]
            fields = line.split()
            if self._is_title(number, fields):
                self._lines = itertools.chain(block[index:], self._lines)
                break
            if not fields:
                continue
            numbers = _parse_numbers(fields, self.length)
            written = fields[1 : self.length + 1]
            unlisted = [word for word in written if word not in ids]
            if numbers is None:
                bad.add(number, self._malformed(fields))
            elif unlisted:
                bad.add(number, f'"{unlisted[0]}" is not among the 1-grams. Add it there.')
            else:
                words[stopped_at] = [ids[word] for word in written]
                values[stopped_at] = numbers

        parsed = ~np.isnan(values[:, 0])
        return words[parsed], values[parsed]
