"""Joined into asrkit.lang.graphs.text_graphs."""

from asrkit.lang.graphs.text_graphs import Readings, biased_graph

__all__ = ["Readings", "biased_graph"]
