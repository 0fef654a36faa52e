"""P, the token LM of the LF-MMI denominator: estimating it from transcripts, and reading and writing it."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError, some
from asrkit.core.textfile import read_fields
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang import symbols
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.building import from_ngram
from asrkit.lang.lm import kneser_ney
from asrkit.lang.lm.arpa import DATA_MARK, read_arpa

_SILENCE_AT_EDGES = 0.8
_SILENCE_BETWEEN_WORDS = 0.2
_PRUNING = (0, 0, 1)
_LONGEST_BACKOFF_CHAIN = 20


def _draw_spelling(lang: Lang, text: str, rng: random.Random) -> list[str]:
    """Return the tokens of a transcript, with pronunciations and optional silences drawn at random."""
    words = lang.encode(text)
    tokens = []
    for position in range(len(words) + 1):
        chance = _SILENCE_BETWEEN_WORDS if 0 < position < len(words) else _SILENCE_AT_EDGES
        if lang.silence and rng.random() < chance:
            tokens.append(lang.silence)
        if position < len(words):
            word = lang.words[words[position]]
            tokens.extend(rng.choice(lang.lexicon[word]))
    return tokens


def estimate_token_lm(lang: Lang, transcripts: Iterable[str], order: int) -> TokenLm:
    """Return P, estimated from one spelling of each transcript.

    N-grams of three or more tokens that occur once are pruned.
    """
    rng = random.Random(0)
    ids = {token: index for index, token in enumerate(lang.tokens[1:])}
    spellings = (_draw_spelling(lang, text, rng) for text in transcripts)
    sentences = ([ids[token] for token in spelling] for spelling in spellings)
    return from_ngram(kneser_ney.estimate(sentences, ids, order, _PRUNING, name="P"), lang.tokens)


def _text_lines(lm: TokenLm) -> Iterator[str]:
    # A cost is 0.0 − weight, since −weight would print as -0.
    for state in range(lm.num_states):
        if lm.backoff[state] >= 0:
            yield f"{state} {lm.backoff[state]} {lm.num_classes} 0 {0.0 - lm.backoff_weight[state]:.7g}"
        for arc in range(lm.first_arc[state], lm.first_arc[state + 1]):
            label = lm.label[arc]
            cost = 0.0 - lm.weight[arc]
            if label == 0:
                yield f"{state} {cost:.7g}"
            else:
                yield f"{state} {lm.target[arc]} {label} {label} {cost:.7g}"


def write_token_lm(path: Path, lm: TokenLm) -> None:
    """Write OpenFst's text, with the id of `#0`, which follows the last token's, on back-off arcs."""
    write_lines(path, _text_lines(lm))


class _FstLine(NamedTuple):
    """A line of OpenFst's text format: an arc, or a final state if the target is -1."""

    number: int
    source: int
    target: int
    label: int
    """0 for back-off, and for a final state."""
    weight: float


def _is_transducer(arc_rows: Sequence[list[str]]) -> bool:
    """Return whether arcs have two labels. Four fields may be an acceptor's arc with a cost."""
    if any(len(fields) == 5 for fields in arc_rows):
        return True
    return all(len(fields) == 4 and fields[3] in (fields[2], "0", symbols.EPSILON) for fields in arc_rows)


def _labels(arc_rows: Sequence[list[str]], tokens: Sequence[str]) -> dict[str, int]:
    """Return the label of each symbol that an arc may have, whether the file uses ids or names."""
    if all(fields[2].isdecimal() for fields in arc_rows):
        labels = {str(index): index for index in range(len(tokens))}
        labels[str(len(tokens))] = 0
    else:
        labels = {token: index for index, token in enumerate(tokens)}
        labels[symbols.BACKOFF] = 0
    labels[symbols.EPSILON] = 0
    return labels


def _parse_line(
    path: Path, number: int, fields: list[str], is_transducer: bool, labels: Mapping[str, int]
) -> _FstLine:
    is_final = len(fields) <= 2
    arc_fields = 4 if is_transducer else 3
    cost_at = 1 if is_final else arc_fields
    malformed = AsrkitError(
        f'{path}:{number}: cannot read "{" ".join(fields)}". '
        "Write an arc as: SOURCE TARGET TOKEN TOKEN COST, and a final state as: STATE COST"
    )
    try:
        source = int(fields[0])
        target = -1 if is_final else int(fields[1])
        weight = -float(fields[cost_at]) if len(fields) > cost_at else 0.0
    except ValueError:
        raise malformed from None
    if not weight < math.inf or len(fields) not in (cost_at, cost_at + 1):
        raise malformed
    if is_final:
        return _FstLine(number, source, target, 0, weight)
    if target < 0:
        raise malformed
    if fields[2] not in labels:
        raise AsrkitError(
            f'{path}:{number}: "{fields[2]}" is neither a token nor #0. Build P with this tokens.txt.'
        )
    return _FstLine(number, source, target, labels[fields[2]], weight)


def _refuse_endless_backoff(path: Path, backoffs: Mapping[int, _FstLine]) -> None:
    for state, line in backoffs.items():
        for _ in range(_LONGEST_BACKOFF_CHAIN):
            if state not in backoffs:
                break
            state = backoffs[state].target
        else:
            raise AsrkitError(
                f"{path}:{line.number}: back-off from here does not end. It must lead to shorter histories."
            )


def _read_fst(path: Path, tokens: Sequence[str]) -> TokenLm:
    rows = list(read_fields(path))
    arc_rows = [fields for _, fields in rows if len(fields) > 2]
    is_transducer = _is_transducer(arc_rows)
    labels = _labels(arc_rows, tokens)

    states: dict[int, int] = {}  # renumbered as they appear, so that the start is 0
    arcs: list[_FstLine] = []
    backoffs: dict[int, _FstLine] = {}
    for number, fields in rows:
        line = _parse_line(path, number, fields, is_transducer, labels)
        states.setdefault(line.source, len(states))
        if line.target >= 0:
            states.setdefault(line.target, len(states))
        if line.target < 0 or line.label > 0:
            arcs.append(line)
        elif line.source in backoffs:
            raise AsrkitError(f"{path}:{number}: state {line.source} has a second back-off arc. Keep one.")
        else:
            backoffs[line.source] = line
    _refuse_endless_backoff(path, backoffs)

    backoff = np.full(len(states), -1)
    backoff_weight = np.zeros(len(states))
    for line in backoffs.values():
        backoff[states[line.source]] = states[line.target]
        backoff_weight[states[line.source]] = line.weight
    return TokenLm.build(
        len(tokens),
        source=[states[arc.source] for arc in arcs],
        target=[states.get(arc.target, -1) for arc in arcs],
        label=[arc.label for arc in arcs],
        weight=[arc.weight for arc in arcs],
        backoff=backoff,
        backoff_weight=backoff_weight,
    )


def _read_token_arpa(path: Path, tokens: Sequence[str]) -> TokenLm:
    lm = read_arpa(path)
    known = {*tokens, symbols.SENTENCE_START, symbols.SENTENCE_END, symbols.UNKNOWN}
    unknown = [word for word in lm.vocabulary if word not in known]
    if unknown:
        raise AsrkitError(
            f"{path}: {some(unknown)}: not in tokens.txt. Give a model over the tokens, not words."
        )
    return from_ngram(lm, tokens)


def read_token_lm(path: Path, tokens: Sequence[str]) -> TokenLm:
    """Return P from an ARPA file over token names, or from OpenFst's text over token ids or names."""
    has_arpa_header = any(fields == [DATA_MARK] for _, fields in read_fields(path))
    lm = _read_token_arpa(path, tokens) if has_arpa_header else _read_fst(path, tokens)
    has_final_state = (lm.label == 0).any()
    if not has_final_state or not lm.label.any():
        raise AsrkitError(f"{path}: P is empty: it needs arcs and a final state. Estimate it again.")
    return lm
