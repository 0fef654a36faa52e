"""Drawings of small graphs, through Graphviz."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.fsa.acceptor import Fsa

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
