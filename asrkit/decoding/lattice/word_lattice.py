"""Joined into asrkit.decoding.lattices."""

from asrkit.decoding.lattices import Lattice, LatticeScales

__all__ = ["Lattice", "LatticeScales"]
