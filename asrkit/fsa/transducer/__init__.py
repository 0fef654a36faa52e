"""Sums over a transducer's lattice of frames and tokens."""
