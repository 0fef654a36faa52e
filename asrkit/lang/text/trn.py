"""NIST's trn files, which sclite and Sphinx use: each line is `WORD WORD ... (ID)`. And sclite's alternatives."""

from __future__ import annotations

import re
from typing import TypeAlias

Network: TypeAlias = "list[str | list[Network]]"
"""Words in order. A list among them holds alternatives, of which one is said."""

_LINE = re.compile(r"(?P<text>.*)\(\s*(?P<id>[^\s()]+)(?:\s+-?\d+)?\s*\)\s*")
"""Sphinx's decoders write a score after the id."""
_SENTENCE_MARKS = ("<s>", "</s>")
_ALTERNATIVES = re.compile(r"\{[^{}]*/|\{\s")
_WORD_OR_BRACE = re.compile(r"\{[^{}/\s]+\}|[{}]|[^{}\s]+")
"""A word in braces, such as {NOISE}, is a word."""
_OPTIONAL_WORD = re.compile(r"\(([^()]+)\)")
_DEEPEST = 20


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
