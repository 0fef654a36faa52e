"""Settings, errors, text files, atomic writes and the checkpoint format."""

from asrkit.core.errors import AsrkitError

__all__ = ["AsrkitError"]
