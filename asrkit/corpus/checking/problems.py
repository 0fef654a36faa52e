"""Joined into `inventory`."""

from asrkit.corpus.checking.inventory import LEFT_OUT, printable

__all__ = ["LEFT_OUT", "printable"]
