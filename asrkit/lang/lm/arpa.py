"""Reading and writing back-off n-gram models in the ARPA format."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError, some
from asrkit.core.progress import progress
from asrkit.core.textfile import read_lines
from asrkit.lang.bad_lines import BadLines
from asrkit.lang.chunks import Column, chunks
from asrkit.lang.lm.arpa_parser import WordTable
from asrkit.lang.lm.arpa_sections import DATA_MARK, END_MARK, ArpaSections, refuse_other_forms
from asrkit.lang.lm.merging import rename_words
from asrkit.lang.lm.ngram import Level, NgramLm, find_keys
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START, UNKNOWN

_LOG_10 = math.log(10)
_NEVER = -99.0
"""What ARPA files write for the logarithm of zero."""
_ADDED_RANK = 0.9
"""An added word is likelier than this share of the vocabulary: whoever adds a word expects to hear it."""
_MOST_COMMENT_LINES = 1000
"""Some toolkits write a page of comments before the header."""
_MARKS = (SENTENCE_START, SENTENCE_END)
_log = logging.getLogger(__name__)


def is_arpa(path: Path) -> bool:
    """Return whether a file is an ARPA file rather than plain text."""
    refuse_other_forms(path)
    lines = read_lines(path, BadLines(path).add)  # whoever reads the file reports its bad lines
    filled = (line.strip() for _, line in lines if line.strip())
    return DATA_MARK in itertools.islice(filled, _MOST_COMMENT_LINES)


def read_arpa_words(path: Path) -> Iterator[str]:
    """Yield the words as they are written, without reading beyond the unigrams."""
    for word, _, _ in ArpaSections(path).unigrams():
        yield word


class _UnsortedLevel:
    """A section's n-grams in the order of the file, whose seven digits single precision holds."""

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
    """Sort a level by key. Of an n-gram that is listed twice, keep the likelier, and return the other's key."""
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
    """Return what `_find` does, after inserting the n-grams that are missing, with NaN as their probability."""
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
    """Append a section's n-grams, unsorted.

    Some pruners drop a history and keep its continuations. Such a history is put back.
    """
    rows = _UnsortedLevel()
    orphan_words = []
    orphan_values = []
    for words, values in blocks:
        history = _find(levels, words[:, :-1], size)
        found = history >= 0
        rows.extend(history[found] * size + words[found, -1], values[found])
        orphan_words.append(words[~found])
        orphan_values.append(values[~found])
    level = rows.take()
    levels.append(level)

    words = np.concatenate(orphan_words)
    if len(words):
        history = _insert_histories(levels, words[:, :-1], size)
        rows.extend(history * size + words[:, -1], np.concatenate(orphan_values))
        orphans = rows.take()
        level.key = np.append(level.key, orphans.key)
        level.log_prob = np.append(level.log_prob, orphans.log_prob)
        level.backoff = np.append(level.backoff, orphans.backoff)


def _phrase(levels: list[Level], key: int, vocabulary: list[str]) -> str:
    """Return the words of the n-gram that has `key` in the last level."""
    history, word = divmod(key, len(vocabulary))
    if len(levels) == 1:
        return vocabulary[word]
    return f"{_phrase(levels[:-1], levels[-2].key[history], vocabulary)} {vocabulary[word]}"


def _sort_last_level(path: Path, levels: list[Level], vocabulary: list[str]) -> None:
    repeated = _sort(levels[-1])
    if len(repeated):
        _log.warning(
            f"{path}: {len(repeated):,} {len(levels)}-gram(s) are listed again, such as "
            f'"{_phrase(levels, repeated[0], vocabulary)}". The likelier entry is used.'
        )


class _Vocabulary:
    """The words of a file as they are written, and the names that they will get."""

    def __init__(self, rename: Callable[[str], str]) -> None:
        self.ids: dict[str, int] = {}
        self.words = list(_MARKS)
        self.names = list(_MARKS)
        self._rename = rename

    def id_of(self, written: str) -> int:
        """Return a word's id. A word that is new gets one."""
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


def _read_unigrams(path: Path, file: ArpaSections, vocabulary: _Vocabulary, added: Sequence[str]) -> Level:
    rows = [(vocabulary.id_of(word), log_prob, backoff) for word, log_prob, backoff in file.unigrams()]
    if not rows:
        raise AsrkitError(f"{path}: the model has no n-grams. Estimate it again.")

    usual = float(np.quantile([max(log_prob, _NEVER) for _, log_prob, _ in rows], _ADDED_RANK))
    names = set(vocabulary.names)
    for word in dict.fromkeys(added):
        if word not in names:
            rows.append((vocabulary.append(word, word), usual, 0.0))

    # Every word has a unigram, even a sentence mark that the file leaves out.
    listed = set(vocabulary.ids.values())
    rows += [(mark, _NEVER, 0.0) for mark in range(len(_MARKS)) if mark not in listed]

    table = np.array(rows)
    level = _UnsortedLevel()
    level.extend(table[:, 0], table[:, 1:])
    return level.take()


def _read_as_written(path: Path, vocabulary: _Vocabulary, added: Sequence[str]) -> NgramLm:
    file = ArpaSections(path)
    levels = [_read_unigrams(path, file, vocabulary, added)]
    _sort_last_level(path, levels, vocabulary.words)

    total = sum(file.promised.values())
    with progress(None, path.name, total, "n-grams", unit_scale=True, initial=len(vocabulary.ids)) as bar:

        def blocks(table: WordTable) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for words, values in file.longer_ngrams(vocabulary.ids, table):
                bar.update(len(words))
                yield words, values

        table = WordTable.build(vocabulary.ids)
        while file.next_section():
            _append_level(levels, blocks(table), len(vocabulary.words))
            _sort_last_level(path, levels, vocabulary.words)

    lm = NgramLm.from_levels(vocabulary.words, levels)
    # A history that was put back has what back-off gives it.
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

    Its words pass through `rename`, and those that come out the same are merged. Each word of `added`
    that it lacks gets a unigram.
    """
    vocabulary = _Vocabulary(rename)
    return rename_words(_read_as_written(path, vocabulary, added), vocabulary.names)


def _formatted(natural_logs: np.ndarray, template: str) -> np.ndarray:
    """Return each value in base 10, as text. Many are equal, and are formatted only once."""
    distinct, index = np.unique(natural_logs.astype(np.float64), return_inverse=True)
    in_base_10 = np.maximum(distinct / _LOG_10, _NEVER)
    return np.array([template % value for value in in_base_10.tolist()], object)[index]


def _ngram_lines(lm: NgramLm, nodes: slice, length: int, names: np.ndarray) -> str:
    """Return the lines of some n-grams of one length, without the last newline."""
    cells = np.full((nodes.stop - nodes.start, 2 * length + 1), " ", object)
    cells[:, 0] = _formatted(lm.log_prob[nodes], "%.7g\t")

    history = np.arange(nodes.start, nodes.stop)
    for position in reversed(range(length)):
        history, word = lm.split_keys(history)
        cells[:, 2 * position + 1] = names[word]

    backoff = lm.backoff[nodes]
    cells[:, -1] = "\n"
    cells[backoff != 0, -1] = _formatted(backoff[backoff != 0], "\t%.7g\n")
    return "".join(cells.ravel().tolist()).removesuffix("\n")


def _text(lm: NgramLm, name: str) -> Iterator[str]:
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
    write_lines(path, _text(lm, path.name))
