"""The first pass: searches over a graph or over token prefixes, and lattice generation."""
