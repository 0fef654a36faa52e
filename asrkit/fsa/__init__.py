"""Weighted acceptors, and sums over their paths. Needs only torch, numpy and numba."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asrkit.fsa.acceptor import Fsa, draw
    from asrkit.fsa.scores import BestPath, arc_posteriors, best_paths, label_posteriors, total_scores

__all__ = ["BestPath", "Fsa", "arc_posteriors", "best_paths", "draw", "label_posteriors", "total_scores"]


def __getattr__(name: str) -> Any:
    """Import the names above on first use. They need torch, and decoding uses parts of this package without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "acceptor" if name in ("Fsa", "draw") else "scores"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
