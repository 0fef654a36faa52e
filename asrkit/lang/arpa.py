"""The ARPA format of back-off n-gram models."""

from __future__ import annotations

import itertools
import math
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_fields
from asrkit.lang.ngram import NgramLm, find_keys
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START, UNKNOWN

_LOG_10 = math.log(10)
_NEVER = -99.0
"""What ARPA files write for the logarithm of zero."""
_ADDED_RANK = 0.9
"""An added word is likelier than this share of the vocabulary: whoever adds a word expects to hear it."""
LONGEST_NGRAM = 16
_RESERVED = {SENTENCE_START: SENTENCE_START, SENTENCE_END: SENTENCE_END, UNKNOWN.lower(): UNKNOWN}


class _Section(NamedTuple):
    words: np.ndarray
    """[n-grams, length]"""
    values: np.ndarray
    """[n-grams, 2]: the log probability and the back-off weight, in base 10."""


def _refuse_binary(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as stream:
            if stream.read(7) == b"mmap lm":
                raise AsrkitError(
                    f"{path}: this is a KenLM binary. Give the ARPA file that it was built from."
                )


def is_arpa(path: Path) -> bool:
    """Tell an ARPA file from plain text. Some toolkits write a page of comments before the header."""
    _refuse_binary(path)
    return any(fields == ["\\data\\"] for _, fields in itertools.islice(read_fields(path), 1000))


def _without_irstlm_forms(
    path: Path, lines: Iterator[tuple[int, list[str]]]
) -> Iterator[tuple[int, list[str]]]:
    for number, fields in lines:
        if fields[0] in ("iARPA", "qARPA"):
            raise AsrkitError(
                f"{path}:{number}: this is IRSTLM's {fields[0]}, whose numbers are not ARPA's. "
                "Convert it with: compile-lm --text=yes IN OUT"
            )
        yield number, fields


def _rows(path: Path) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the line number, the length and the fields of each n-gram, and check the header's counts."""
    _refuse_binary(path)
    lines = read_fields(path)
    if not any(fields == ["\\data\\"] for _, fields in _without_irstlm_forms(path, lines)):
        raise AsrkitError(
            f"{path}: there is no \\data\\ line, so this is not an ARPA file. Give plain text as --lm-text."
        )
    promised: dict[int, int] = {}
    length = seen = number = 0
    for number, fields in lines:
        if length and fields[0][0] != "\\":
            seen += 1
            yield number, length, fields
            continue
        line = "".join(fields).lower()
        if not length and (header := re.fullmatch(r"ngram(\d+)=(\d+)", line)):
            if int(header[1]) > LONGEST_NGRAM:
                raise AsrkitError(
                    f"{path}:{number}: the order is above {LONGEST_NGRAM}. Estimate a shorter model."
                )
            promised[int(header[1])] = int(header[2])
            continue
        if length and seen != promised[length]:
            raise AsrkitError(
                f"{path}:{number}: the header promises {promised[length]} {length}-grams, but there are {seen}. "
                "Correct the header, or write the file again."
            )
        if length and line == "\\end\\" and not any(count for n, count in promised.items() if n > length):
            return
        length, seen = length + 1, 0
        if line != f"\\{length}-grams:" or length not in promised:
            expected = (
                f"\\{length}-grams:" if length in promised else "\\end\\" if promised else "ngram 1=COUNT"
            )
            raise AsrkitError(
                f'{path}:{number}: expected {expected} but found "{" ".join(fields)}". Correct the line.'
            )
    raise AsrkitError(f"{path}:{number}: the file stops before \\end\\. Copy or download it again.")


def _parse(
    path: Path, rename: Callable[[str], str], added: Sequence[str]
) -> tuple[list[str], list[_Section]]:
    vocabulary = {SENTENCE_START: 0, SENTENCE_END: 1}
    ids = dict(vocabulary)
    words: list[array[int]] = []
    values: list[array[float]] = []
    for number, length, fields in _rows(path):
        while len(words) < length:
            words.append(array("i"))
            values.append(array("d"))
        try:
            if not length < len(fields) <= length + 2:
                raise ValueError
            log_prob, backoff = float(fields[0]), float(fields[-1]) if len(fields) > length + 1 else 0.0
            if not (log_prob < 1e-3 and backoff < math.inf):
                raise ValueError
            if length == 1:
                name = _RESERVED.get(fields[1].lower()) or rename(fields[1])
                ids[fields[1]] = vocabulary.setdefault(name, len(vocabulary))
            words[-1].extend([ids[word] for word in fields[1 : length + 1]])
        except ValueError:
            raise AsrkitError(
                f'{path}:{number}: cannot read "{" ".join(fields)}". '
                f"Write a {length}-gram as: LOG10-PROBABILITY {'WORD ' * length}[BACK-OFF]"
            ) from None
        except KeyError as error:
            raise AsrkitError(
                f'{path}:{number}: "{error.args[0]}" is not among the 1-grams. Add it there.'
            ) from None
        values[-1].extend((log_prob, backoff))
    if not words:
        raise AsrkitError(f"{path}: the model has no n-grams. Estimate it again.")
    usual = np.quantile(values[0][::2], _ADDED_RANK) if added else 0
    for word in (word for word in added if word not in vocabulary):
        words[0].append(vocabulary.setdefault(word, len(vocabulary)))
        values[0].extend((usual, 0))
    # Every word has a unigram, even a sentence mark that the file leaves out.
    words[0].extend((0, 1))
    values[0].extend((_NEVER, 0, _NEVER, 0))
    return list(vocabulary), [
        _Section(np.frombuffer(w, np.int32).reshape(-1, n), np.frombuffer(v).reshape(-1, 2))
        for n, (w, v) in enumerate(zip(words, values), 1)
    ]


def _assemble(vocabulary: list[str], sections: list[_Section]) -> NgramLm:
    key, values, first_node = np.array([-1]), np.zeros((1, 2)), [0, 1]
    for length, section in enumerate(sections, 1):
        parent = np.zeros(len(section.words), np.int64)
        for column in section.words.T[:-1]:
            parent = find_keys(key, np.where(parent < 0, -2, parent * len(vocabulary) + column))
        if (parent < 0).any():
            # Some pruners drop a history and keep its continuations. It has what back-off gives it.
            histories, lower = np.unique(section.words[parent < 0, :-1], axis=0), sections[length - 2]
            unknown = np.tile([np.nan, 0], (len(histories), 1))
            sections[length - 2] = _Section(
                np.vstack([lower.words, histories]), np.vstack([lower.values, unknown])
            )
            return _assemble(vocabulary, sections)
        keys = parent * len(vocabulary) + section.words[:, -1]
        # Of n-grams that renaming has made equal, the likeliest stays.
        order = np.lexsort((-section.values[:, 0], keys))
        order = order[np.diff(keys[order], prepend=-1) > 0]
        key, values = np.append(key, keys[order]), np.vstack([values, section.values[order]])
        first_node.append(len(key))
    values[first_node[-2] :, 1] = 0
    log_prob = np.where(values[:, 0] <= _NEVER, -np.inf, values[:, 0] * _LOG_10)
    lm = NgramLm(vocabulary, key, log_prob, values[:, 1] * _LOG_10, first_node)
    for length in range(2, lm.order):
        implied = first_node[length] + np.flatnonzero(np.isnan(log_prob[lm.nodes_of_length(length)]))
        if len(implied):
            log_prob[implied] = lm.backed_off(implied)
    return lm


def read_arpa(path: Path, rename: Callable[[str], str] = str, added: Sequence[str] = ()) -> NgramLm:
    """Read a plain or gzipped ARPA file, passing its words through `rename`. Those of `added` get unigrams."""
    return _assemble(*_parse(path, rename, added))


def read_arpa_words(path: Path) -> Iterator[str]:
    for _, length, fields in _rows(path):
        if length > 1:
            return
        yield from fields[1:2]


def _lines(lm: NgramLm) -> Iterator[str]:
    names = [word.lower() if word == UNKNOWN else word for word in lm.vocabulary]
    # KenLM loads no model without a section for bigrams.
    lengths = range(1, max(lm.order, 2) + 1)
    sections = [lm.nodes_of_length(length) if length <= lm.order else slice(0, 0) for length in lengths]
    yield "\\data\\"
    yield from (f"ngram {length}={nodes.stop - nodes.start}" for length, nodes in zip(lengths, sections))
    phrases = [""]
    for length, nodes in zip(lengths, sections):
        yield f"\n\\{length}-grams:"
        parents, words = np.divmod(lm.key[nodes], len(names))
        parents -= lm.first_node[length - 1]
        phrases = [f"{phrases[p]} {names[w]}".lstrip() for p, w in zip(parents.tolist(), words.tolist())]
        log_probs = np.maximum(lm.log_prob[nodes] / _LOG_10, _NEVER).tolist()
        backoffs = (lm.backoff[nodes] / _LOG_10 * (length < lm.order)).tolist()
        for phrase, log_prob, backoff in zip(phrases, log_probs, backoffs):
            yield f"{log_prob:.7g}\t{phrase}\t{backoff:.7g}" if backoff else f"{log_prob:.7g}\t{phrase}"
    yield "\n\\end\\"


def write_arpa(path: Path, lm: NgramLm) -> None:
    write_lines(path, _lines(lm))
