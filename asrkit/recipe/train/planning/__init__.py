"""Fitting a run to its corpus and its machine before it starts."""
