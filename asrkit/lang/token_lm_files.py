"""P: estimating it from transcripts, and reading and writing it."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError, some
from asrkit.core.textfile import read_fields
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang import kneser_ney, symbols
from asrkit.lang.arpa import read_arpa
from asrkit.lang.directory import Lang
from asrkit.lang.ngram import NgramLm

_SILENCE_AT_EDGES, _SILENCE_BETWEEN_WORDS = 0.8, 0.2


def from_ngram(lm: NgramLm, tokens: Sequence[str]) -> TokenLm:
    """Return `lm` as P. N-grams of symbols that are not tokens are left out."""
    ids = {token: index for index, token in enumerate(tokens) if index} | {symbols.SENTENCE_END: 0}
    ids.setdefault(symbols.UNKNOWN, ids.get(symbols.UNKNOWN.lower(), -1))
    graph = lm.graph(for_summing=True)
    label = np.array([ids.get(word, -1) for word in lm.vocabulary])[graph.word]
    weight = np.where(label < 0, -np.inf, graph.weight)
    return TokenLm.build(
        len(tokens), graph.source, graph.target, label, weight, graph.backoff, graph.backoff_weight
    )


def estimate_token_lm(lang: Lang, transcripts: Iterable[str], order: int) -> TokenLm:
    """Estimate P from one spelling of each transcript, with variants and silences drawn at random.

    N-grams of three or more tokens that occur once are pruned.
    """
    draw = random.Random(0)

    def spelt(text: str) -> Iterator[int]:
        words = lang.encode(text)
        for i in range(len(words) + 1):
            chance = _SILENCE_BETWEEN_WORDS if 0 < i < len(words) else _SILENCE_AT_EDGES
            if lang.silence and draw.random() < chance:
                yield lang.token_ids[lang.silence] - 1
            if i < len(words):
                yield from (
                    lang.token_ids[token] - 1 for token in draw.choice(lang.lexicon[lang.words[words[i]]])
                )

    return from_ngram(
        kneser_ney.estimate(map(spelt, transcripts), lang.tokens[1:], order, (0, 0, 1)), lang.tokens
    )


def write_token_lm(path: Path, lm: TokenLm) -> None:
    """Write OpenFst's text, with the id of `#0`, which follows the last token's, on back-off arcs."""

    def lines() -> Iterator[str]:
        for q in range(lm.num_states):
            if lm.backoff[q] >= 0:
                yield f"{q} {lm.backoff[q]} {lm.num_classes} 0 {0.0 - lm.backoff_weight[q]:.7g}"
            for arc in range(lm.first_arc[q], lm.first_arc[q + 1]):
                label, cost = lm.label[arc], 0.0 - lm.weight[arc]
                yield f"{q} {lm.target[arc]} {label} {label} {cost:.7g}" if label else f"{q} {cost:.7g}"

    write_lines(path, lines())


def _read_fst(path: Path, tokens: Sequence[str]) -> TokenLm:
    rows = list(read_fields(path))
    arc_rows = [fields for _, fields in rows if len(fields) > 2]
    # Four fields are an acceptor's arc with a cost, or a transducer's without.
    transducer = any(len(fields) == 5 for fields in arc_rows) or all(
        len(fields) == 4 and fields[3] in (fields[2], "0", symbols.EPSILON) for fields in arc_rows
    )
    numbered = all(fields[2].isdecimal() for fields in arc_rows)
    names = [str(index) for index in range(len(tokens) + 1)] if numbered else [*tokens, symbols.BACKOFF]
    labels = {name: index % len(tokens) for index, name in enumerate(names)} | {symbols.EPSILON: 0}
    states: dict[int, int] = {}
    arcs: list[tuple[int, int, int, float]] = []
    backoffs: dict[int, tuple[int, float, int]] = {}
    for number, fields in rows:
        named = 1 if len(fields) <= 2 else 4 if transducer else 3
        try:
            ends = [states.setdefault(int(field), len(states)) for field in fields[: min(named, 2)]]
            weight = -float(fields[named]) if len(fields) > named else 0.0
            if not weight < math.inf or not named <= len(fields) <= named + 1:
                raise ValueError
        except ValueError:
            raise AsrkitError(
                f'{path}:{number}: cannot read "{" ".join(fields)}". '
                "Write an arc as: SOURCE TARGET TOKEN TOKEN COST, and a final state as: STATE COST"
            ) from None
        if named == 1:
            arcs.append((ends[0], -1, 0, weight))
        elif fields[2] not in labels:
            raise AsrkitError(
                f'{path}:{number}: "{fields[2]}" is neither a token nor #0. Build P with this tokens.txt.'
            )
        elif labels[fields[2]]:
            arcs.append((ends[0], ends[1], labels[fields[2]], weight))
        elif ends[0] in backoffs:
            raise AsrkitError(f"{path}:{number}: state {fields[0]} has a second back-off arc. Keep one.")
        else:
            backoffs[ends[0]] = (ends[1], weight, number)
    for q, (_, _, number) in backoffs.items():
        chain = [q]
        while chain[-1] in backoffs:
            chain.append(backoffs[chain[-1]][0])
            if chain[-1] in chain[:-1] or len(chain) > 20:
                raise AsrkitError(
                    f"{path}:{number}: back-off from here does not end. It must lead to shorter histories."
                )
    backoff, backoff_weight = ([backoffs.get(q, (-1, 0.0))[i] for q in range(len(states))] for i in (0, 1))
    source, target, label, weights = ([arc[i] for arc in arcs] for i in range(4))
    return TokenLm.build(len(tokens), source, target, label, weights, backoff, backoff_weight)


def read_token_lm(path: Path, tokens: Sequence[str]) -> TokenLm:
    """Read P from an ARPA file over token names, or from OpenFst's text over token ids or names."""
    if any(fields == ["\\data\\"] for _, fields in read_fields(path)):
        ngram = read_arpa(path)
        marks = {symbols.SENTENCE_START, symbols.SENTENCE_END, symbols.UNKNOWN}
        if foreign := [word for word in ngram.vocabulary if word not in marks and word not in tokens]:
            raise AsrkitError(
                f"{path}: {some(foreign)}: not in tokens.txt. Give a model over the tokens, not words."
            )
        lm = from_ngram(ngram, tokens)
    else:
        lm = _read_fst(path, tokens)
    if not (lm.label == 0).any() or not lm.label.any():
        raise AsrkitError(f"{path}: P is empty: it needs arcs and a final state. Estimate it again.")
    return lm
