"""Weighted acceptors over a network's output classes."""

from __future__ import annotations

import copy
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.fsa import text
from asrkit.fsa.checks import check_log_weights, whole_numbers
from asrkit.fsa.trellis import Trellis, acceptor_trellis

_LARGEST_ID = 2**31 - 2


def _freeze(values: Any, name: str, lowest: int) -> np.ndarray:
    array = whole_numbers(values, name)
    wrong = (array < lowest) | (array > _LARGEST_ID)
    if wrong.any():
        raise ValueError(
            f"{name}[{np.argmax(wrong)}] is {array[wrong][0]}, outside {lowest} to {_LARGEST_ID}"
        )
    # A view of immutable bytes: the kernels rely on what was checked staying as it is.
    return np.frombuffer(array.tobytes(), np.int64)


class Fsa:
    """A weighted acceptor, with k2's conventions.

    State 0 is the start and the highest state is the final one. Arcs into the final state, and no
    others, have label -1 and take no frame. Every other arc takes one frame and reads the network's
    output for its label; label 0 is no exception. Scores are natural logarithms, and may be a tensor
    that requires a gradient. Arcs keep the order in which they were given.

    >>> graph = Fsa.from_str("0 0 0 0.0\\n0 1 2 -0.5\\n1 2 -1 0.0\\n2")
    >>> graph.num_states, graph.num_arcs, graph.labels.tolist()
    (3, 3, [0, 2, -1])
    """

    def __init__(
        self, sources: Any, destinations: Any, labels: Any, scores: Any, num_states: int | None = None
    ) -> None:
        """Make a graph from one sequence a column. `num_states` defaults to what the arcs imply."""
        self._sources = _freeze(sources, "sources", 0)
        self._destinations = _freeze(destinations, "destinations", 0)
        self._labels = _freeze(labels, "labels", -1)
        if not len(self._sources) == len(self._destinations) == len(self._labels):
            raise ValueError("sources, destinations and labels must have the same length")
        self._scores = self._check_scores(scores)
        highest = int(max(self._sources.max(initial=0), self._destinations.max(initial=0)))
        if num_states is None:
            has_final_state = (self._labels == -1).any()
            num_states = max(2, highest + 1 if has_final_state else highest + 2)
        if num_states <= max(highest, 1):
            raise ValueError(f"num_states is {num_states}, but must be at least {max(highest, 1) + 1}")
        self._num_states = num_states
        self._check_final_state()
        self._derived: dict[str, Any] = {}
        """What was compiled from the arcs. Copies with other scores share it."""

    def _check_final_state(self) -> None:
        final = self._num_states - 1
        ends = self._labels == -1
        enters_final = self._destinations == final
        faults = {
            f"leaves the final state {final}": self._sources == final,
            f"has label -1 but does not enter the final state {final}": ends & ~enters_final,
            f"enters the final state {final} without label -1": enters_final & ~ends,
        }
        for cause, is_wrong in faults.items():
            if is_wrong.any():
                arc = np.argmax(is_wrong)
                raise ValueError(f"arc {arc} ({self._sources[arc]} -> {self._destinations[arc]}) {cause}")

    def _check_scores(self, scores: Any) -> Tensor:
        tensor = scores if isinstance(scores, Tensor) else torch.tensor(np.asarray(scores, np.float32))
        if tensor.shape != (self.num_arcs,) or not tensor.is_floating_point():
            raise ValueError(f"scores must be {self.num_arcs} floating-point numbers, one an arc")
        check_log_weights("scores", tensor)
        return tensor

    @property
    def sources(self) -> np.ndarray:
        return self._sources

    @property
    def destinations(self) -> np.ndarray:
        return self._destinations

    @property
    def labels(self) -> np.ndarray:
        return self._labels

    @property
    def scores(self) -> Tensor:
        return self._scores

    @property
    def num_states(self) -> int:
        return self._num_states

    @property
    def num_arcs(self) -> int:
        return len(self._labels)

    def with_scores(self, scores: Tensor) -> Fsa:
        """Return the same graph with other scores, sharing all that was compiled from its arcs."""
        other = copy.copy(self)
        other._scores = self._check_scores(scores)
        return other

    @classmethod
    def from_str(cls, s: str) -> Fsa:
        """Return the graph of k2's text: `source destination label [score]` lines, then the final state alone."""
        return cls(*text.parse_k2(s))

    @classmethod
    def from_openfst(cls, s: str, acceptor: bool = True) -> Fsa:
        """Return the graph of OpenFst's text, in which weights are costs. Of a transducer, the input labels count.

        Labels are kept as they are, so 0 is class 0 and not epsilon, as in k2.
        """
        return cls(*text.parse_openfst(s, acceptor))

    @classmethod
    def from_k2(cls, fsa: Any) -> Fsa:
        """Return the graph of a single `k2.Fsa`. Gradients flow back to its scores."""
        if len(fsa.shape) != 2:
            raise ValueError("fsa is a vector of graphs: convert fsa[0], fsa[1], ... one at a time")
        arcs = fsa.arcs.values().cpu()
        return cls(arcs[:, 0], arcs[:, 1], arcs[:, 2], fsa.scores, max(2, fsa.shape[0]))

    def to_str(self) -> str:
        """Return k2's text, with the arcs sorted by source as k2 requires."""
        return text.format_k2(self._arcs_by_source(), self.num_states)

    def to_openfst(self) -> str:
        """Return OpenFst's text for an acceptor."""
        return text.format_openfst(self._arcs_by_source())

    def to_k2(self) -> Any:
        """Return a `k2.Fsa`, with the arcs sorted by source. Gradients flow back to these scores."""
        from asrkit.fsa.k2_backend import make_fsa

        return make_fsa(self.sources, self.destinations, self.labels, self.scores, self.num_states)

    def to_dot(self, symbols: Sequence[str] | Mapping[int, str] | None = None) -> str:
        """Return the graph in Graphviz's language, naming labels by `symbols`."""
        return text.format_dot(self._arcs_by_source(), self.num_states, symbols)

    def __repr__(self) -> str:
        return f"Fsa({self.num_states} states, {self.num_arcs} arcs)"

    def _arcs_by_source(self) -> list[text.Arc]:
        columns = (self.sources, self.destinations, self.labels, self.scores)
        return sorted(zip(*(column.tolist() for column in columns)), key=lambda arc: arc[0])

    def _dense_states(self) -> tuple[int, np.ndarray, np.ndarray]:
        """Return the number of states and the arcs' ends once unused state numbers are dropped."""
        states, ends = np.unique(np.concatenate([[0], self.sources, self.destinations]), return_inverse=True)
        return len(states), ends[1 : self.num_arcs + 1], ends[self.num_arcs + 1 :]

    def _trellis(self) -> Trellis:
        if "trellis" not in self._derived:
            self._derived["trellis"] = acceptor_trellis(*self._dense_states(), self.labels)
        return self._derived["trellis"]


_MOST_ARCS = 1000


def draw(graph: Fsa, path: str | Path, symbols: Sequence[str] | Mapping[int, str] | None = None) -> None:
    """Write a picture of `graph`, naming labels by `symbols`.

    The suffix chooses the format. `.svg`, `.png` and `.pdf` need Graphviz's `dot`; `.dot` does not.
    """
    path = Path(path)
    kind = path.suffix.lower().lstrip(".")
    if kind not in ("dot", "svg", "png", "pdf"):
        raise ValueError(f'path must end in .dot, .svg, .png or .pdf, not "{path.name}"')
    picture = graph.to_dot(symbols).encode()
    if kind != "dot":
        if graph.num_arcs > _MOST_ARCS:
            raise ValueError(f"graph has {graph.num_arcs} arcs, and a picture takes at most {_MOST_ARCS}")
        if shutil.which("dot") is None:
            raise AsrkitError(
                f"{path}: drawing needs Graphviz's dot program. Install graphviz, or write a .dot file."
            )
        picture = subprocess.run(
            ["dot", f"-T{kind}"], input=picture, stdout=subprocess.PIPE, check=True
        ).stdout
    with atomic_path(path) as partial:
        partial.write_bytes(picture)
