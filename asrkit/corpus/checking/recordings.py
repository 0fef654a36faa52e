"""Joined into `probing`."""

from asrkit.corpus.checking.probing import probe_all

__all__ = ["probe_all"]
