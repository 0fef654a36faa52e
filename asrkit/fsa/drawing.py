"""Drawings of small graphs, through Graphviz."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.fsa.text import Arc

if TYPE_CHECKING:
    from asrkit.fsa.acceptor import Fsa

_MOST_ARCS = 1000


def _quoted(label: str) -> str:
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("&", "&amp;"), ("\n", "\\n")):
        label = label.replace(special, escaped)
    return f'"{label}"'


def to_dot(arcs: Sequence[Arc], num_states: int, symbols: Sequence[str] | Mapping[int, str] | None) -> str:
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
        lines.append(f"{source} -> {target} [label={_quoted(f'{name}/{score:.3g}' if score else name)}]")
    return "\n  ".join(lines) + "\n}\n"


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
