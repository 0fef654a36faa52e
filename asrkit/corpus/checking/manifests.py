"""Joined into `inventory`."""

from asrkit.corpus.checking.inventory import recording_entry, set_version, supervision_entry, write_set

__all__ = ["recording_entry", "set_version", "supervision_entry", "write_set"]
