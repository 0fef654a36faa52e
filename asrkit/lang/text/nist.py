"""Lines of NIST's transcript formats, which both scoring and the corpus importers read.

    trn, of sclite and Sphinx:           WORD WORD ... (ID)
    STM, of TED-LIUM and Switchboard:    RECORDING CHANNEL SPEAKER START END <LABELS> WORD ...

The words of both may use sclite's notation for alternatives.
"""

from __future__ import annotations

import re
from typing import NamedTuple, TypeAlias

Network: TypeAlias = "list[str | list[Network]]"
"""A sequence of words, in which a nested list holds alternatives."""

_LINE = re.compile(r"(?P<text>.*)\(\s*(?P<id>[^\s()]+)(?:\s+-?\d+)?\s*\)\s*")
"""Sphinx's decoders write a score after the id."""
_SENTENCE_MARKS = ("<s>", "</s>")
_ALTERNATIVES = re.compile(r"\{[^{}]*/|\{\s")
_WORD_OR_BRACE = re.compile(r"\{[^{}/\s]+\}|[{}]|[^{}\s]+")
"""A word in braces, such as {NOISE}, is a word."""
_OPTIONAL_WORD = re.compile(r"\(([^()]+)\)")
_DEEPEST = 20

NOT_SCORED = "ignore_time_segment_in_scoring"
_LABELS = re.compile(r"<([^<>\s]*,[^<>\s]*|[oO]|NA|)>")
_NO_WORDS = re.compile(r"(?<=\w)\(\d\)|<sil>|\(\S+-\d+\.\d+-\S+\)\s*$")
"""A pronunciation's number, a pause, and the id at the end of a line of TED-LIUM 1."""


def split_trn_line(line: str) -> tuple[str, str] | None:
    """Return the id and the text, or None if the line does not end in an id.

    >>> split_trn_line("<s> open (the) door </s> (a-1)")
    ('a-1', 'open (the) door')
    """
    match = _LINE.fullmatch(line)
    if match is None:
        return None
    words = [word for word in match["text"].split() if word not in _SENTENCE_MARKS]
    return match["id"], " ".join(words)


def _parse_word(word: str) -> str | list[Network]:
    optional = _OPTIONAL_WORD.fullmatch(word)
    return [[optional[1]], [word], []] if optional else word


def parse_alternatives(text: str) -> Network:
    """Return the words of a text in sclite's notation: `{ a / b }`, `@` for no word, and `(a)` for an optional one.

    >>> parse_alternatives("we are { going to / gonna / @ } and/or")
    ['we', 'are', [['going', 'to'], ['gonna'], []], 'and/or']
    """
    if not _ALTERNATIVES.search(text):
        return list(map(_parse_word, text.split()))
    whole: Network = []
    groups = [[whole]]  # the alternatives so far, of the whole text and of each brace that is open
    for token in _WORD_OR_BRACE.findall(text):
        if token == "{":
            groups.append([[]])
        elif len(groups) == 1:
            whole.append(_parse_word(token))
        elif token == "}":
            closed = groups.pop()
            groups[-1][-1].append(closed)
        else:
            for part in re.findall("/|[^/]+", token):
                if part == "/":
                    groups[-1].append([])
                elif part != "@":
                    groups[-1][-1].append(_parse_word(part))
        if len(groups) > _DEEPEST:
            break
    if len(groups) > 1 or "}" in whole:
        raise ValueError("the braces do not pair up. Write alternatives as: { going to / gonna / @ }")
    return whole


def first_reading(network: Network) -> list[str]:
    """Return the words with the first of every set of alternatives."""
    words = []
    for item in network:
        words += [item] if isinstance(item, str) else first_reading(item[0])
    return words


class StmLine(NamedTuple):
    recording: str
    channel: str
    speaker: str
    start: str
    end: str
    labels: str
    text: str


def split_stm_line(line: str) -> StmLine:
    """Return the fields as they are written. Pronunciation numbers and pauses are removed from the text.

    >>> split_stm_line("call A ann 0 2.5 <o,f0,female> the(2) <sil> gate")[3:]
    ('0', '2.5', 'o,f0,female', 'the gate')
    """
    fields = line.split()
    if len(fields) < 5:
        raise ValueError("write each line as: RECORDING CHANNEL SPEAKER START END WORD WORD ...")
    recording, channel, speaker, start, end, *words = fields
    labels = _LABELS.fullmatch(words[0]) if words else None
    text = _NO_WORDS.sub("", " ".join(words[1:] if labels else words))
    return StmLine(
        recording, channel, speaker, start, end, labels[1] if labels else "", " ".join(text.split())
    )
