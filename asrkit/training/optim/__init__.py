"""Optimisers, one file each, and what stands between a loss and new weights."""
