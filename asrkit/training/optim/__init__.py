"""Optimisers, learning-rate schedules, and the step from a loss to new weights."""
