"""Joined into asrkit.decoding.lattices."""

from asrkit.decoding.lattices import NbestList, nbest

__all__ = ["NbestList", "nbest"]
