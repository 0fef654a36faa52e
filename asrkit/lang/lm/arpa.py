"""Reading and writing back-off n-gram models in the ARPA format.

The text is parsed a block of lines at a time, by `str.split` and numpy. Each section then becomes a level of
`NgramLm`'s trie. Lines may be in any order, and a few bad ones are reported and left out.
"""

from __future__ import annotations

import itertools
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError, some
from asrkit.core.progress import progress
from asrkit.core.textfile import read_blocks, read_lines
from asrkit.lang.bad_lines import BadLines
from asrkit.lang.chunks import Column, chunks
from asrkit.lang.lm.merging import rename_words
from asrkit.lang.lm.ngram import Level, NgramLm, find_keys
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START, UNKNOWN

LONGEST_NGRAM = 16
DATA_MARK = "\\data\\"
END_MARK = "\\end\\"
_BLOCK_CHARACTERS = 2**17
"""The file is parsed in blocks of this size, which keeps the temporary strings few."""
_TITLE = re.compile(r"^([^\S\n]*\\.*)", re.MULTILINE)
"""A line that begins with a backslash, and so begins the header or a section, or ends the file."""
_END_OF_LINE = np.array("\0", object)
"""A field that marks the end of each line. No text holds a NUL."""
_HIGHEST_LOG_PROB = 1e-3
"""Some toolkits round a probability of one to slightly more."""
_ENOUGH_BAD_LINES = 2**15
"""After this many bad lines, a section that is mostly bad is refused without reading the rest."""

_LOG_10 = math.log(10)
_NEVER = -99.0
"""ARPA's value for log10(0)."""
_ADDED_QUANTILE = 0.9
"""A word that the user adds gets this quantile of the unigram probabilities, since it is expected to be spoken."""
_MOST_COMMENT_LINES = 1000
"""Some toolkits write a page of comments before the header."""
_MARKS = (SENTENCE_START, SENTENCE_END)

_log = logging.getLogger(__name__)


def _refuse_folder_or_binary(path: Path) -> None:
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


def _split_at_titles(path: Path, undecodable: BadLines) -> Iterator[tuple[int, str]]:
    """Yield blocks of lines that are not blank, each with its first line's number. A title is a block by itself."""
    for number, text in read_blocks(path, _BLOCK_CHARACTERS, undecodable.add):
        for block in _TITLE.split(text) if "\\" in text else [text]:
            if block.strip():
                yield number, block
            number += block.count("\n")


def _to_float(field: str) -> float:
    try:
        return float(field)
    except ValueError:
        return math.nan


def _parse_block(text: str, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Parse lines of n-grams of one length, all at once.

    Returns:
        The indices of the well-formed lines, [n-grams]; their words as strings, [n-grams, length]; their log
        probabilities and back-off weights, [n-grams, 2]; and the indices of the other lines that are not blank.
    """
    fields = np.array(f"{text}\n".replace("\n", f" {_END_OF_LINE} ").split(), object)
    ends = np.flatnonzero(fields == _END_OF_LINE)
    starts = np.append(0, ends[:-1] + 1)
    has_backoff = ends - starts == length + 2
    has_ngram = has_backoff | (ends - starts == length + 1)

    values = np.full((len(ends), 2), [np.nan, 0])
    values[has_ngram, 0] = np.fromiter(map(_to_float, fields[starts[has_ngram]].tolist()), float)
    values[has_backoff, 1] = np.fromiter(map(_to_float, fields[ends[has_backoff] - 1].tolist()), float)
    is_good = (values[:, 0] < _HIGHEST_LOG_PROB) & (values[:, 1] < np.inf)  # false for NaN

    words = fields[starts[is_good, None] + 1 + np.arange(length)]
    return np.flatnonzero(is_good), words, values[is_good], np.flatnonzero(~is_good & (ends > starts))


class _ArpaFile:
    """An ARPA file, opened at its unigrams. Read `ngrams`, and again for as long as `next_section` finds one."""

    def __init__(self, path: Path) -> None:
        _refuse_folder_or_binary(path)
        self.header_counts: dict[int, int] = {}
        self._path = path
        self._undecodable = BadLines(path)
        self._blocks = _split_at_titles(path, self._undecodable)
        self._length = 0
        """The length of the current section's n-grams."""
        self._title = ""
        self._line = 0
        """The number of the line that an error is about: the last title's, or the last that was read."""
        self._skip_to_header()
        self._read_header()
        if not self.next_section():
            raise AsrkitError(f"{path}: the model has no n-grams. Estimate it again.")

    def _error(self, cause: str) -> AsrkitError:
        return AsrkitError(f"{self._path}:{self._line}: {cause}")

    def _skip_to_header(self) -> None:
        for number, text in self._blocks:
            self._line = number
            if text.strip() == DATA_MARK:
                return
            if irstlm := re.search(r"^[^\S\n]*([iq]ARPA)(?!\S)", text, re.MULTILINE):
                self._line += text.count("\n", 0, irstlm.start())
                raise self._error(
                    f"this is IRSTLM's {irstlm[1]}, whose numbers are not ARPA's. "
                    "Convert it with: compile-lm --text=yes IN OUT"
                )
        raise AsrkitError(
            f"{self._path}: there is no {DATA_MARK} line, so this is not an ARPA file. Give plain text as --lm-text."
        )

    def _blocks_until_title(self) -> Iterator[tuple[int, str]]:
        for number, text in self._blocks:
            self._line = number + text.rstrip().count("\n")
            if text.lstrip().startswith("\\"):
                self._title = text.strip()
                return
            yield number, text
        raise self._error(f"the file stops before {END_MARK}. Copy or download it again.")

    def _read_header(self) -> None:
        for first, text in self._blocks_until_title():
            for number, line in enumerate(text.split("\n"), first):
                if not line.strip():
                    continue
                self._line = number
                count = re.fullmatch(r"ngram(\d+)=(\d+)", "".join(line.split()).lower())
                if not count:
                    expected = "\\1-grams:" if self.header_counts else "ngram 1=COUNT"
                    raise self._error(f'expected {expected} but found "{line.strip()}". Correct the line.')
                self._check_length(int(count[1]))
                self.header_counts[int(count[1])] = int(count[2])

    def _check_length(self, length: int) -> None:
        if length > LONGEST_NGRAM:
            raise self._error(f"the order is above {LONGEST_NGRAM}. Estimate a model of a lower order.")

    def _check_count(self, length: int, found: int) -> None:
        """Warn if the header has another count. That is no error: a truncated file is known by its missing end."""
        promised = self.header_counts.get(length, 0)
        if not found <= promised <= found + self._undecodable.count:
            _log.warning(
                f"{self._path}:{self._line}: the header promises {promised:,} {length}-grams, "
                f"but there are {found:,}. Those that are there are used."
            )

    def next_section(self) -> bool:
        """Go on to the n-grams of the next length. Return False at the end of the model."""
        title = "".join(self._title.split()).lower()
        if title == END_MARK:
            for length in self.header_counts:
                if length > self._length:
                    self._check_count(length, 0)
            self._undecodable.report(good=self._line - self._undecodable.count)
            return False
        self._length += 1
        next_title = f"\\{self._length}-grams:"
        if title != next_title:
            expected = next_title if self._length in self.header_counts else END_MARK
            raise self._error(f'expected {expected} but found "{self._title}". Correct the line.')
        self._check_length(self._length)
        return True

    def ngrams(self, id_of: Callable[[str, int], int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the current section in blocks of word ids, [n-grams, length], and base-10 logarithms, [n-grams, 2].

        `id_of` is called like `dict.get`. A line that is malformed or has a word without an id is reported.
        """
        length = self._length
        form = " ".join(["LOG10-PROBABILITY", *["WORD"] * length, "[BACK-OFF]"])
        bad = BadLines(self._path)
        good = 0
        for first, text in self._blocks_until_title():
            rows, words, values, malformed = _parse_block(text, length)
            ids = np.fromiter(map(id_of, words.ravel().tolist(), itertools.repeat(-1)), np.int32).reshape(
                words.shape
            )
            is_listed = (ids >= 0).all(1)

            lines = text.split("\n") if len(malformed) else []
            causes = {
                row: f'cannot read "{" ".join(lines[row].split())}". Write a {length}-gram as: {form}'
                for row in malformed
            }
            for index in np.flatnonzero(~is_listed):
                causes[rows[index]] = (
                    f'"{words[index, ids[index].argmin()]}" is not among the 1-grams. Add it there.'
                )
            for row in sorted(causes):
                bad.add(first + row, causes[row])

            good += int(is_listed.sum())
            if bad.count > _ENOUGH_BAD_LINES:
                bad.refuse_if_many(good)
            yield ids[is_listed], values[is_listed]
        self._undecodable.refuse_if_many(good=sum(self.header_counts.values()) + good)
        bad.report(good)
        self._check_count(length, good + bad.count)


def is_arpa(path: Path) -> bool:
    """Return whether a file is an ARPA file rather than plain text."""
    _refuse_folder_or_binary(path)
    lines = read_lines(path, BadLines(path).add)  # bad lines are reported when the file is really read
    filled = (line.strip() for _, line in lines if line.strip())
    return DATA_MARK in itertools.islice(filled, _MOST_COMMENT_LINES)


def read_arpa_words(path: Path) -> list[str]:
    """Return the words as they are written, without reading beyond the unigrams."""
    ids: dict[str, int] = {}
    for _ in _ArpaFile(path).ngrams(lambda word, _: ids.setdefault(word, len(ids))):
        pass
    return list(ids)


class _UnsortedLevel:
    """A section's n-grams in the order of the file. float32 holds the seven digits that ARPA files have."""

    def __init__(self) -> None:
        self._key = Column(np.int64)
        self._log_prob = Column(np.float32)
        self._backoff = Column(np.float32)

    def extend(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Add n-grams. `values` is [n-grams, 2]: log probabilities and back-off weights, in base 10."""
        log_prob, backoff = values.T
        self._key.extend(keys)
        self._log_prob.extend(np.where(log_prob <= _NEVER, -np.inf, log_prob * _LOG_10))
        self._backoff.extend(backoff * _LOG_10)

    def take(self) -> Level:
        return Level(self._key.take(), self._log_prob.take(), self._backoff.take())


def _select(level: Level, rows: np.ndarray) -> None:
    level.key = level.key[rows]
    level.log_prob = level.log_prob[rows]
    level.backoff = level.backoff[rows]


def _sort(level: Level) -> np.ndarray:
    """Sort a level by key, and return the keys that were listed twice. Of those, the likelier entry is kept."""
    if not (level.key[:-1] <= level.key[1:]).all():
        _select(level, np.argsort(level.key))
    is_repeat = np.append(False, level.key[:-1] == level.key[1:])
    if not is_repeat.any():
        return np.empty(0, np.int64)
    repeated = level.key[is_repeat]
    _select(level, np.lexsort((-level.log_prob, level.key))[~is_repeat])
    return repeated


def _find(levels: list[Level], words: np.ndarray, size: int) -> np.ndarray:
    """Return the index in its level of each n-gram of `words`, [n-grams, length], or -1."""
    index = words[:, 0].astype(np.int64)
    for column in range(1, words.shape[1]):
        index = find_keys(levels[column].key, index * size + words[:, column])
    return index


def _insert_histories(levels: list[Level], words: np.ndarray, size: int) -> np.ndarray:
    """Return `_find`'s result, after inserting the missing n-grams with NaN as their probability."""
    index = words[:, 0].astype(np.int64)
    for column in range(1, words.shape[1]):
        level = levels[column]
        keys = index * size + words[:, column]
        missing = np.unique(keys[find_keys(level.key, keys) < 0])
        if len(missing):
            places = np.searchsorted(level.key, missing)
            level.key = np.insert(level.key, places, missing)
            level.log_prob = np.insert(level.log_prob, places, np.nan)
            level.backoff = np.insert(level.backoff, places, 0)
            longer_keys = levels[column + 1].key
            for part in chunks(0, len(longer_keys)):
                longer_keys[part] += size * np.searchsorted(places, longer_keys[part] // size, side="right")
        index = find_keys(level.key, keys)
    return index


def _append_level(levels: list[Level], blocks: Iterable[tuple[np.ndarray, np.ndarray]], size: int) -> None:
    """Append a section's n-grams to `levels`, unsorted.

    Some pruning tools drop a history but keep the n-grams that continue it. Such a history is inserted again.
    """
    rows = _UnsortedLevel()
    orphan_words = []
    orphan_values = []
    for words, values in blocks:
        history = _find(levels, words[:, :-1], size)
        found = history >= 0
        rows.extend(history[found] * size + words[found, -1], values[found])
        if not found.all():
            orphan_words.append(words[~found])
            orphan_values.append(values[~found])
    level = rows.take()
    levels.append(level)

    if orphan_words:
        words = np.concatenate(orphan_words)
        history = _insert_histories(levels, words[:, :-1], size)
        rows.extend(history * size + words[:, -1], np.concatenate(orphan_values))
        orphans = rows.take()
        level.key = np.append(level.key, orphans.key)
        level.log_prob = np.append(level.log_prob, orphans.log_prob)
        level.backoff = np.append(level.backoff, orphans.backoff)


def _ngram_text(levels: list[Level], key: int, vocabulary: list[str]) -> str:
    """Return the words of the n-gram that has `key` in the last level."""
    history, word = divmod(key, len(vocabulary))
    if len(levels) == 1:
        return vocabulary[word]
    return f"{_ngram_text(levels[:-1], levels[-2].key[history], vocabulary)} {vocabulary[word]}"


def _sort_last_level(path: Path, levels: list[Level], vocabulary: list[str]) -> None:
    repeated = _sort(levels[-1])
    if len(repeated):
        _log.warning(
            f"{path}: {len(repeated):,} {len(levels)}-gram(s) are listed again, such as "
            f'"{_ngram_text(levels, repeated[0], vocabulary)}". The likelier entry is used.'
        )


class _Vocabulary:
    """The words of a file as they are written, and their names after renaming."""

    def __init__(self, rename: Callable[[str], str]) -> None:
        self.ids: dict[str, int] = {}
        self.words = list(_MARKS)
        self.names = list(_MARKS)
        self._rename = rename

    def id_of(self, written: str) -> int:
        """Return a word's id. A new word is added."""
        if written in self.ids:
            return self.ids[written]
        if written.lower() in _MARKS:
            self.ids[written] = _MARKS.index(written.lower())
        else:
            name = UNKNOWN if written.upper() == UNKNOWN else self._rename(written)
            self.ids[written] = self.append(written, name)
        return self.ids[written]

    def append(self, written: str, name: str) -> int:
        self.words.append(written)
        self.names.append(name)
        return len(self.words) - 1


def _read_unigrams(path: Path, file: _ArpaFile, vocabulary: _Vocabulary, added: Sequence[str]) -> Level:
    level = _UnsortedLevel()
    log_probs = []
    for words, values in file.ngrams(lambda word, _: vocabulary.id_of(word)):
        level.extend(words[:, 0], values)
        log_probs += values[:, 0].tolist()
    if not log_probs:
        raise AsrkitError(f"{path}: the model has no n-grams. Estimate it again.")

    def add_unigrams(words: list[int], log_prob: float) -> None:
        level.extend(np.array(words), np.full((len(words), 2), [log_prob, 0]))

    names = set(vocabulary.names)
    new_words = [vocabulary.append(word, word) for word in dict.fromkeys(added) if word not in names]
    add_unigrams(new_words, np.quantile(np.maximum(log_probs, _NEVER), _ADDED_QUANTILE))

    # Every word needs a unigram, even a sentence mark that the file leaves out.
    listed = set(vocabulary.ids.values())
    add_unigrams([mark for mark in range(len(_MARKS)) if mark not in listed], _NEVER)
    return level.take()


def _read_as_written(path: Path, vocabulary: _Vocabulary, added: Sequence[str]) -> NgramLm:
    file = _ArpaFile(path)
    levels = [_read_unigrams(path, file, vocabulary, added)]
    _sort_last_level(path, levels, vocabulary.words)

    total = sum(file.header_counts.values())
    with progress(None, path.name, total, "n-grams", unit_scale=True, initial=len(vocabulary.ids)) as bar:

        def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for words, values in file.ngrams(vocabulary.ids.get):
                bar.update(len(words))
                yield words, values

        while file.next_section():
            _append_level(levels, blocks(), len(vocabulary.words))
            _sort_last_level(path, levels, vocabulary.words)

    lm = NgramLm.from_levels(vocabulary.words, levels)
    # A history that was inserted gets the probability that backing off gives it.
    for length in range(2, lm.order):
        for nodes in lm.chunks_of_length(length):
            restored = nodes.start + np.flatnonzero(np.isnan(lm.log_prob[nodes]))
            if len(restored):
                lm.log_prob[restored] = lm.backed_off(restored)
    _report_merged_words(path, vocabulary)
    return lm


def _report_merged_words(path: Path, vocabulary: _Vocabulary) -> None:
    spellings: dict[str, list[str]] = {}
    for word, name in zip(vocabulary.words, vocabulary.names):
        spellings.setdefault(name, []).append(word)
    groups = [words for words in spellings.values() if len(words) > 1]
    if groups:
        examples = some((" = ".join(words[:3]) for words in groups), 3)
        _log.info(f"    {path.name}: merged {sum(map(len, groups)):,} words that normalise alike: {examples}")


def read_arpa(path: Path, rename: Callable[[str], str] = str, added: Sequence[str] = ()) -> NgramLm:
    """Return the model in a plain or gzipped ARPA file.

    Each word is passed through `rename`, and words that get the same name are merged. Each word of `added` that the
    model lacks gets a unigram.
    """
    vocabulary = _Vocabulary(rename)
    return rename_words(_read_as_written(path, vocabulary, added), vocabulary.names)


def _format_logs(natural_logs: np.ndarray, template: str) -> np.ndarray:
    """Return each value in base 10, as text. Equal values, of which there are many, are formatted only once."""
    distinct, index = np.unique(natural_logs.astype(np.float64), return_inverse=True)
    in_base_10 = np.maximum(distinct / _LOG_10, _NEVER)
    return np.array([template % value for value in in_base_10.tolist()], object)[index]


def _ngram_lines(lm: NgramLm, nodes: slice, length: int, names: np.ndarray) -> str:
    """Return the lines of some n-grams of one length, without the last newline."""
    cells = np.full((nodes.stop - nodes.start, 2 * length + 1), " ", object)
    cells[:, 0] = _format_logs(lm.log_prob[nodes], "%.7g\t")

    history = np.arange(nodes.start, nodes.stop)
    for position in reversed(range(length)):
        history, word = lm.split_keys(history)
        cells[:, 2 * position + 1] = names[word]

    backoff = lm.backoff[nodes]
    cells[:, -1] = "\n"
    cells[backoff != 0, -1] = _format_logs(backoff[backoff != 0], "\t%.7g\n")
    return "".join(cells.ravel().tolist()).removesuffix("\n")


def _arpa_lines(lm: NgramLm, name: str) -> Iterator[str]:
    names = np.array([word.lower() if word == UNKNOWN else word for word in lm.vocabulary], object)
    lengths = range(1, max(lm.order, 2) + 1)  # KenLM loads no model without a section for bigrams
    yield DATA_MARK
    for length in lengths:
        yield f"ngram {length}={lm.count(length)}"
    with progress(None, name, len(lm.key) - 1, "n-grams", unit_scale=True) as bar:
        for length in lengths:
            yield f"\n\\{length}-grams:"
            for nodes in lm.chunks_of_length(length):
                yield _ngram_lines(lm, nodes, length, names)
                bar.update(nodes.stop - nodes.start)
    yield f"\n{END_MARK}"


def write_arpa(path: Path, lm: NgramLm) -> None:
    write_lines(path, _arpa_lines(lm, path.name))
