"""Joined into `report`."""

from asrkit.corpus.checking.report import commonest, quantile

__all__ = ["commonest", "quantile"]
