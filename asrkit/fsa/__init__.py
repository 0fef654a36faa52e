"""Weighted acceptors, and sums over their paths. Needs only torch, numpy and numba."""

from asrkit.fsa.acceptor import Fsa
from asrkit.fsa.drawing import draw
from asrkit.fsa.scores import BestPath, arc_posteriors, best_paths, label_posteriors, total_scores

__all__ = ["BestPath", "Fsa", "arc_posteriors", "best_paths", "draw", "label_posteriors", "total_scores"]
