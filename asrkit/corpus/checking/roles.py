"""Joined into `splits`."""

from asrkit.corpus.checking.splits import load_roles, store_roles

__all__ = ["load_roles", "store_roles"]
