"""Joined into asrkit.inference.labelling.output."""

from asrkit.inference.labelling.output import Journal, version_of

__all__ = ["Journal", "version_of"]
