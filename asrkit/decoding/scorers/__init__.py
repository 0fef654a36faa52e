"""The second pass: named scores for a lattice's paths."""
