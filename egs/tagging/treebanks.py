"""Tagged sentences from CoNLL-U, from `word/TAG` lines, or from lines that alternate word and tag."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asrkit.core import AsrkitError
from asrkit.core.textfile import read_lines

_COLUMNS = {"upos": 3, "xpos": 4}
_NAMES = {"train": "train(ing)?", "dev": "dev|development|val|valid|validation", "test": "test"}
Lines = list[tuple[int, str]]


class Sentence(NamedTuple):
    place: str
    words: list[str]
    tags: list[str]


def _fields(line: str) -> list[str]:
    """Split a line of CoNLL-U into its fields. A word may contain spaces, but editors may turn tabs into spaces."""
    by_tabs = [field.strip() for field in line.strip().split("\t")]
    return by_tabs if len(by_tabs) == 10 else line.split()


def _conllu(path: Path, lines: Lines, tag_set: str) -> Iterator[Sentence]:
    sentence = Sentence("", [], [])
    for number, line in lines:
        if line.lstrip().startswith("#"):
            continue
        fields = _fields(line)
        if len(fields) != 10 or not re.fullmatch(r"\d+([-.]\d+)?", fields[0]):
            raise AsrkitError(
                f"{path}:{number}: a line of CoNLL-U has a number and nine more fields. Repair this one."
            )
        if not fields[0].isdecimal():  # a contraction whose words follow, or an elided word
            continue
        if fields[0] == "1":
            yield sentence
            sentence = Sentence(f"{path}:{number}", [], [])
        if int(fields[0]) != len(sentence.words) + 1:
            raise AsrkitError(
                f"{path}:{number}: word {fields[0]} follows word {len(sentence.words)}. Repair the sentence."
            )
        tag = fields[_COLUMNS[tag_set]]
        if tag == "_":
            raise AsrkitError(
                f'{path}:{number}: "{fields[1]}" has no {tag_set} tag. Give it one, or change --tag-set.'
            )
        sentence.words.append(fields[1])
        sentence.tags.append(tag)
    yield sentence


def _is_slashed(token: str) -> bool:
    word, _, tag = token.rpartition("/")
    return bool(word and tag) and not word.endswith("\\")


def _sentence(place: str, pairs: list[tuple[str, str]]) -> Sentence:
    """In the Penn Treebank, `JJ|NN` is an undecided tag, of which the first is used, and -NONE- marks a trace."""
    kept = [(word.replace("\\/", "/"), tag.split("|")[0] or tag) for word, tag in pairs if tag != "-NONE-"]
    return Sentence(place, [word for word, _ in kept], [tag for _, tag in kept])


def _slashed(path: Path, lines: Lines) -> Iterator[Sentence]:
    """Read one sentence per line, or Penn .pos files, where phrases have brackets and a full stop ends a sentence."""
    ruled = any(line.startswith("=====") for _, line in lines)
    pairs: list[tuple[str, str]] = []
    for number, line in lines:
        is_rule = line.startswith(("=====", "*x*"))
        tokens = [] if is_rule else [token for token in line.split() if token not in "[]"]
        for token in tokens:
            if not _is_slashed(token):
                raise AsrkitError(f'{path}:{number}: "{token}" has no tag. Write each word as: word/TAG')
            word, _, tag = token.rpartition("/")
            pairs.append((word, tag))
        tags = [tag for _, tag in pairs if tag not in ("''", ")")]
        has_stop = tags[-1:] == ["."]
        is_last_line = number == lines[-1][0]
        if not ruled or not tokens or has_stop or is_last_line:
            yield _sentence(f"{path}:{number}", pairs)
            pairs = []


def _alternating(path: Path, lines: Lines) -> Iterator[Sentence]:
    """`The DT cat NN`, a sentence a line. With one pair on every line, a blank line ends the sentence."""
    in_columns = all(len(line.split()) == 2 for _, line in lines)
    pairs: list[tuple[str, str]] = []
    for (number, line), (following, _) in zip(lines, [*lines[1:], (0, "")]):
        tokens = line.split()
        if len(tokens) % 2:
            raise AsrkitError(
                f"{path}:{number}: the line has {len(tokens)} items, so a word lacks its tag. Write: word TAG word TAG"
            )
        pairs += zip(tokens[::2], tokens[1::2])
        if not in_columns or following != number + 1:
            yield _sentence(f"{path}:{number}", pairs)
            pairs = []


def read_file(path: Path, tag_set: str = "upos") -> list[Sentence]:
    lines = [(number, line) for number, line in read_lines(path) if line.strip()]
    head = [line for _, line in lines if not line.startswith(("#", "=====", "*x*"))][:50]
    tokens = [token for line in head for token in line.split() if token not in "[]"]
    begins_as_conllu = head and _fields(head[0])[:1] in (["1"], ["1-2"]) and "_" in tokens
    if ".conllu" in path.name.lower() or begins_as_conllu:
        sentences = _conllu(path, lines, tag_set)
    elif sum(map(_is_slashed, tokens)) > len(tokens) / 2:
        sentences = _slashed(path, lines)
    else:
        sentences = _alternating(path, lines)
    with_words = [sentence for sentence in sentences if sentence.words]
    if not with_words:
        raise AsrkitError(f"{path} has no tagged sentences. Write it again, or remove it.")
    return with_words


def read_part(folder: Path, part: str, tag_set: str) -> list[Sentence]:
    """Return the sentences of the files and subfolders of `folder` that have `part`, such as dev, in their names."""
    pattern = re.compile(rf"(?<![a-z])({_NAMES[part]})(?![a-z])")
    named = [path for path in sorted(folder.glob("[!.]*")) if pattern.search(path.name.lower())]
    # A Universal Dependencies folder has an untagged .txt file beside each .conllu file.
    treebanks = [path for path in named if ".conllu" in path.name.lower()]
    sentences = []
    for path in treebanks or named:
        for file in sorted(path.rglob("[!.]*")) if path.is_dir() else [path]:
            if file.is_file():
                sentences += read_file(file, tag_set)
    if not sentences:
        raise AsrkitError(
            f'{folder} has no tagged sentences in a file or folder with "{part}" in its name. Correct --data-dir.'
        )
    return sentences
