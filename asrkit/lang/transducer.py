"""Transducers as arrays, and their passage to and from OpenFst.

kaldifst's Python calls handle one arc at a time, so whole graphs travel in OpenFst's binary form.
"""

from __future__ import annotations

import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import kaldifst
import numpy as np

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.core.kernels import kernel
from asrkit.fsa.trellis import group_starts

_KIND = struct.pack("<ii6si8si", 2125659606, 6, b"vector", 8, b"standard", 2)
_SIZES = struct.Struct("<iQqqq")
"""Flags, properties, the start, and the numbers of states and arcs. Each state follows as its final cost
and a 64-bit count of arcs, and each of its arcs as input, output, cost and target."""
_EXPANDED_AND_MUTABLE = 3


@kernel
def _state_offsets(body: Any, states: int) -> Any:
    offsets = np.zeros(states + 1, np.int64)
    for q in range(states):
        if offsets[q] + 3 > len(body) or body[offsets[q] + 1] < 0:
            return offsets[:0]
        offsets[q + 1] = offsets[q] + 3 + 4 * np.int64(body[offsets[q] + 1])
    return offsets


class Transducer(NamedTuple):
    """Arcs are sorted by source. Label 0 is epsilon, and costs are negated natural logarithms."""

    start: int
    first_arc: np.ndarray
    target: np.ndarray
    input: np.ndarray
    output: np.ndarray
    cost: np.ndarray
    final_cost: np.ndarray
    """For each state; inf if it is not final."""

    @classmethod
    def build(
        cls, source: Any, target: Any, input: Any, output: Any, cost: Any, final_cost: Any, start: int = 0
    ) -> Transducer:
        """Make a transducer from arcs in any order. Each state's arcs end up sorted by input."""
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

    @property
    def source(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.final_cost), dtype=np.int32), np.diff(self.first_arc))

    def is_sound(self) -> bool:
        """Tell whether the arrays fit together, so that following arcs stays within them."""
        states, arcs = len(self.final_cost), len(self.target)
        return bool(
            0 <= self.start < states == len(self.first_arc) - 1
            and self.first_arc[0] == 0
            and self.first_arc[-1] == arcs == len(self.input) == len(self.output) == len(self.cost)
            and (np.diff(self.first_arc) >= 0).all()
            and self.target.max(initial=0) < states
            and min(column.min(initial=0) for column in (self.target, self.input, self.output)) >= 0
        )

    def text_lines(self) -> Iterator[str]:
        """Yield OpenFst's text form, for a transducer that starts in state 0."""
        columns = (self.source, self.target, self.input, self.output, self.cost)
        for source, target, input, output, cost in zip(*(column.tolist() for column in columns)):
            yield f"{source} {target} {input} {output} {cost:.7g}"
        yield from (f"{q} {self.final_cost[q]:.7g}" for q in np.flatnonzero(self.final_cost < np.inf))

    def save(self, path: Path) -> None:
        states, arcs = len(self.final_cost), len(self.target)
        body = np.zeros(3 * states + 4 * arcs, np.int32)
        at = 3 * np.arange(states) + 4 * self.first_arc[:-1]
        body[at], body[at + 1] = self.final_cost.view(np.int32), np.diff(self.first_arc)
        at = 3 * (self.source.astype(np.int64) + 1) + 4 * np.arange(arcs)
        for offset, column in enumerate((self.input, self.output, self.cost.view(np.int32), self.target)):
            body[at + offset] = column
        with atomic_path(path) as partial, partial.open("wb") as stream:
            stream.write(_KIND + _SIZES.pack(0, _EXPANDED_AND_MUTABLE, self.start, states, arcs))
            stream.write(body.data)

    @classmethod
    def load(cls, path: Path) -> Transducer:
        damaged = AsrkitError(f"{path}: the graph is damaged. Delete it and run prepare.sh again.")
        header = len(_KIND) + _SIZES.size
        with path.open("rb") as stream:
            head, body = stream.read(header), np.fromfile(stream, np.int32)
        if len(head) < header or not head.startswith(_KIND):
            raise damaged
        _, _, start, states, _ = _SIZES.unpack(head[len(_KIND) :])
        offsets = _state_offsets(body, states) if 0 <= states <= len(body) else np.empty(0, np.int64)
        if len(offsets) == 0 or offsets[-1] != len(body):
            raise damaged
        in_arcs = np.ones(len(body), bool)
        for offset in range(3):
            in_arcs[offsets[:-1] + offset] = False
        input, output, cost, target = body[in_arcs].reshape(-1, 4).T.copy()
        first_arc = (offsets - 3 * np.arange(states + 1)) // 4
        graph = cls(
            start,
            first_arc,
            target,
            input,
            output,
            cost.view(np.float32),
            body[offsets[:-1]].view(np.float32),
        )
        if states and not graph.is_sound():
            raise damaged
        return graph

    def to_openfst(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder, "graph.fst"))
            return kaldifst.StdVectorFst.read(str(Path(folder, "graph.fst")))

    @classmethod
    def from_openfst(cls, fst: Any) -> Transducer:
        with tempfile.TemporaryDirectory() as folder:
            fst.write(str(Path(folder, "graph.fst")))
            return cls.load(Path(folder, "graph.fst"))
