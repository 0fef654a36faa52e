"""`Fst`, the transducer type that modules pass to each other, and its conversion to and from OpenFst.

kaldifst's Python calls handle one arc at a time, so whole graphs are converted through OpenFst's binary format. After
the header, that format has only 32-bit fields. Each state has its final cost and a 64-bit count of arcs, followed by
its arcs, each as input, output, cost and target.
"""

from __future__ import annotations

import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.core.kernels import kernel
from asrkit.fsa.trellis import group_starts
from asrkit.lang.chunks import Column, expand_ranges, weighted_chunks

_KIND = struct.pack("<ii6si8si", 2125659606, 6, b"vector", 8, b"standard", 2)
"""The magic number, the types of graph and arc, and the version."""
_SIZES = struct.Struct("<iQqqq")
"""Flags, properties, the start, and the numbers of states and arcs."""
_EXPANDED_AND_MUTABLE = 3
_STATE_FIELDS = 3
_ARC_FIELDS = 4


@kernel
def _first_arcs(body: Any, num_states: int) -> Any:
    """Return each state's first arc, [states + 1], or an empty array if the counts do not match the size of `body`."""
    first_arc = np.zeros(num_states + 1, np.int64)
    at = 0
    for state in range(num_states):
        if at + _STATE_FIELDS > len(body) or body[at + 1] < 0:
            return first_arc[:0]
        num_arcs: Any = np.int64(body[at + 1])
        first_arc[state + 1] = first_arc[state] + num_arcs
        at += _STATE_FIELDS + _ARC_FIELDS * num_arcs
    return first_arc if at == len(body) else first_arc[:0]


def _layout(first_arc: np.ndarray) -> Iterator[tuple[slice, np.ndarray, slice, np.ndarray]]:
    """Yield the binary format in chunks: a range of states, their offsets, a range of arcs and theirs."""
    num_arcs = np.diff(first_arc)
    for states in weighted_chunks(num_arcs + 1):
        state = np.arange(states.start, states.stop)
        owner, arc = expand_ranges(first_arc[states], num_arcs[states])
        state_at = _STATE_FIELDS * state + _ARC_FIELDS * first_arc[states]
        arc_at = _STATE_FIELDS * (state[owner] + 1) + _ARC_FIELDS * arc
        yield states, state_at, slice(first_arc[states.start], first_arc[states.stop]), arc_at


class Fst(NamedTuple):
    """A weighted transducer in arrays. Arcs are sorted by source, label 0 is epsilon, and a cost is −ln p."""

    start: int
    first_arc: np.ndarray
    """[states + 1]"""
    target: np.ndarray
    input: np.ndarray
    output: np.ndarray
    cost: np.ndarray
    final_cost: np.ndarray
    """[states]; inf where a state is not final."""

    @classmethod
    def build(
        cls, source: Any, target: Any, input: Any, output: Any, cost: Any, final_cost: Any, start: int = 0
    ) -> Fst:
        """Return the transducer of arcs given in any order. Each state's arcs end up sorted by input."""
        order = np.lexsort((input, source))
        return cls(
            start,
            group_starts(np.asarray(source, np.int64), len(final_cost)),
            np.asarray(target, np.int32)[order],
            np.asarray(input, np.int32)[order],
            np.asarray(output, np.int32)[order],
            np.asarray(cost, np.float32)[order],
            np.asarray(final_cost, np.float32),
        )

    @classmethod
    def join(cls, parts: Iterable[Fst]) -> Fst:
        """Concatenate `parts`, which each hold consecutive states of one transducer that starts in state 0.

        The targets of a part's arcs are already state numbers of the whole transducer.
        """
        first_arc = Column(np.int64)
        first_arc.extend(np.array([0]))
        columns = {name: Column(np.int32) for name in ("target", "input", "output")}
        columns |= {name: Column(np.float32) for name in ("cost", "final_cost")}
        for part in parts:
            first_arc.extend(len(columns["target"]) + part.first_arc[1:])
            for name, column in columns.items():
                column.extend(getattr(part, name))
        return cls(0, first_arc.take(), **{name: column.take() for name, column in columns.items()})

    @property
    def source(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.final_cost), dtype=np.int32), np.diff(self.first_arc))

    def is_valid(self) -> bool:
        """Return whether the arrays are consistent, so that following arcs never indexes outside them."""
        num_states = len(self.final_cost)
        num_arcs = len(self.target)
        return bool(
            0 <= self.start < num_states == len(self.first_arc) - 1
            and self.first_arc[0] == 0
            and self.first_arc[-1] == num_arcs == len(self.input) == len(self.output) == len(self.cost)
            and (self.first_arc[:-1] <= self.first_arc[1:]).all()
            and self.target.max(initial=0) < num_states
            and all(column.min(initial=0) >= 0 for column in (self.target, self.input, self.output))
        )

    def text_lines(self) -> Iterator[str]:
        """Yield OpenFst's text form, for a transducer that starts in state 0."""
        columns = (self.source, self.target, self.input, self.output, self.cost)
        for source, target, input, output, cost in zip(*(column.tolist() for column in columns)):
            yield f"{source} {target} {input} {output} {cost:.7g}"
        for state in np.flatnonzero(self.final_cost < np.inf):
            yield f"{state} {self.final_cost[state]:.7g}"

    def _binary_chunks(self) -> Iterator[np.ndarray]:
        """Yield the fields of all states and arcs."""
        arc_columns = (self.input, self.output, self.cost.view(np.int32), self.target)
        for states, state_at, arcs, arc_at in _layout(self.first_arc):
            offset = state_at[0]
            fields = np.zeros(_STATE_FIELDS * len(state_at) + _ARC_FIELDS * len(arc_at), np.int32)
            fields[state_at - offset] = self.final_cost[states].view(np.int32)
            fields[state_at - offset + 1] = np.diff(self.first_arc[states.start : states.stop + 1])
            for field, column in enumerate(arc_columns):
                fields[arc_at - offset + field] = column[arcs]
            yield fields

    def save(self, path: Path) -> None:
        self.save_parts(path, [self], self.start)

    @staticmethod
    def save_parts(path: Path, parts: Iterable[Fst], start: int = 0) -> None:
        """Write what `join` would return, holding only one part at a time."""
        num_states = 0
        num_arcs = 0
        with atomic_path(path) as partial, partial.open("wb") as stream:
            stream.seek(len(_KIND) + _SIZES.size)
            for part in parts:
                for fields in part._binary_chunks():
                    stream.write(fields.data)
                num_states += len(part.final_cost)
                num_arcs += len(part.target)
            stream.seek(0)
            stream.write(_KIND + _SIZES.pack(0, _EXPANDED_AND_MUTABLE, start, num_states, num_arcs))

    @classmethod
    def load(cls, path: Path) -> Fst:
        damaged = AsrkitError(f"{path}: the graph is damaged. Delete it and run prepare.sh again.")
        with path.open("rb") as stream:
            kind = stream.read(len(_KIND))
            sizes = stream.read(_SIZES.size)
            body = np.fromfile(stream, np.int32)
        if kind != _KIND or len(sizes) < _SIZES.size:
            raise damaged
        _, _, start, num_states, _ = _SIZES.unpack(sizes)
        if not 0 <= num_states <= len(body):
            raise damaged
        first_arc = _first_arcs(body, num_states)
        if len(first_arc) == 0:
            raise damaged

        final_cost = np.empty(num_states, np.int32)
        arc_columns = np.empty((_ARC_FIELDS, first_arc[-1]), np.int32)
        for states, state_at, arcs, arc_at in _layout(first_arc):
            final_cost[states] = body[state_at]
            for field in range(_ARC_FIELDS):
                arc_columns[field, arcs] = body[arc_at + field]
        input, output, cost, target = arc_columns
        graph = cls(
            start, first_arc, target, input, output, cost.view(np.float32), final_cost.view(np.float32)
        )
        if num_states and not graph.is_valid():
            raise damaged
        return graph

    def to_openfst(self) -> Any:
        import kaldifst  # here, so that P can be built where only k2 is installed

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "graph.fst")
            self.save(path)
            return kaldifst.StdVectorFst.read(str(path))

    @classmethod
    def from_openfst(cls, fst: Any) -> Fst:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "graph.fst")
            fst.write(str(path))
            return cls.load(path)
