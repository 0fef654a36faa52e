"""An acceptor as text: k2's form, OpenFst's and Graphviz's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Arc = tuple[int, int, int, float]
"""Source, destination, label, score."""


def _rows(s: str) -> Iterator[tuple[int, list[str]]]:
    if not isinstance(s, str):
        raise ValueError(f"s must be a string, not {type(s).__name__}")
    for number, line in enumerate(s.lstrip("\ufeff").splitlines(), 1):
        fields = line.split()
        if fields:
            yield number, fields


def _numbers(number: int, fields: list[str], integers: int, form: str) -> tuple[list[int], float]:
    """Return the first `integers` fields, and the optional weight after them."""
    try:
        if not integers <= len(fields) <= integers + 1:
            raise ValueError
        weight = float(fields[integers]) if len(fields) > integers else 0.0
        values = [int(field) for field in fields[:integers]]
        if math.isnan(weight) or min(values[:2]) < 0 or min(values) < -1 or max(values) >= 2**31 - 2:
            raise ValueError
    except ValueError:
        raise ValueError(
            f'line {number} of the graph is "{" ".join(fields)}", but should be: {form}'
        ) from None
    return values, weight


def _columns(arcs: Sequence[Arc], num_states: int) -> tuple[Any, ...]:
    columns = [[arc[column] for arc in arcs] for column in range(4)]
    return (*columns, num_states)


def parse_k2(s: str) -> tuple[Any, ...]:
    """Return the arguments of `Fsa`."""
    arcs: list[Arc] = []
    final = None
    for number, fields in _rows(s):
        if final is not None:
            raise ValueError(f"line {number} of the graph follows the final state, which must come last")
        if len(fields) == 1:
            (final,), _ = _numbers(number, fields, 1, "the final state")
        else:
            (source, target, label), score = _numbers(number, fields, 3, "source destination label [score]")
            arcs.append((source, target, label, score))
    if final is None and arcs:
        raise ValueError("the graph has no final state: end it with a line that holds that state's number")
    highest_other = max((max(source, target - 1) for source, target, _, _ in arcs), default=0)
    if final is not None and final <= highest_other:
        raise ValueError(f"the graph's final state {final} must be its highest, with no arc leaving it")
    return _columns(arcs, (final or 1) + 1)


def parse_openfst(s: str, acceptor: bool) -> tuple[Any, ...]:
    """Return the arguments of `Fsa`. The first line's state changes numbers with state 0."""
    arcs: list[Arc] = []
    form = "source destination label [cost]" if acceptor else "source destination input output [cost]"
    for number, fields in _rows(s):
        if len(fields) <= 2:
            (state,), cost = _numbers(number, fields, 1, "state [cost]")
            arcs.append((state, -1, -1, 0.0 - cost))
        else:
            values, cost = _numbers(number, fields, 3 if acceptor else 4, form)
            arcs.append((values[0], values[1], values[2], 0.0 - cost))
    start = arcs[0][0] if arcs else 0
    final = 1 + max((max(source, target) for source, target, _, _ in arcs), default=0)
    renamed = {start: 0, 0: start, -1: final}
    arcs = [
        (renamed.get(source, source), renamed.get(target, target), label, score)
        for source, target, label, score in arcs
    ]
    return _columns(arcs, final + 1)


def _shortest(score: float) -> str:
    return str(np.float32(score))


def format_k2(arcs: Sequence[Arc], num_states: int) -> str:
    lines = [f"{source} {target} {label} {_shortest(score)}\n" for source, target, label, score in arcs]
    return "".join(lines) + f"{num_states - 1}\n"


def format_openfst(arcs: Sequence[Arc]) -> str:
    """Return the text of arcs sorted by source. A state has one final cost, so its arcs labelled -1 are summed."""

    def cost(score: float) -> str:
        return "Infinity" if score == -math.inf else _shortest(0.0 - score)

    finals: dict[int, float] = {}
    lines = []
    for source, target, label, score in arcs:
        if label == -1:
            finals[source] = float(np.logaddexp(finals.get(source, -math.inf), score))
        else:
            lines.append(f"{source} {target} {label} {cost(score)}")
    if not lines or not lines[0].startswith("0 "):  # the first line names the start
        lines.insert(0, f"0 {cost(finals.pop(0, -math.inf))}")
    lines += [f"{state} {cost(score)}" for state, score in finals.items()]
    return "".join(f"{line}\n" for line in lines)


def _quote(label: str) -> str:
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("&", "&amp;"), ("\n", "\\n")):
        label = label.replace(special, escaped)
    return f'"{label}"'


def format_dot(
    arcs: Sequence[Arc], num_states: int, symbols: Sequence[str] | Mapping[int, str] | None
) -> str:
    names = symbols if isinstance(symbols, Mapping) else dict(enumerate(symbols or ()))
    lines = [
        "digraph {",
        "rankdir=LR",
        "node [shape=circle]",
        "0 [style=bold]",
        f"{num_states - 1} [shape=doublecircle]",
    ]
    for source, target, label, score in arcs:
        name = str(names.get(label, label))
        caption = f"{name}/{score:.3g}" if score else name
        lines.append(f"{source} -> {target} [label={_quote(caption)}]")
    return "\n  ".join(lines) + "\n}\n"
