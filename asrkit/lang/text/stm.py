"""Joined into asrkit.lang.text.nist."""

from asrkit.lang.text.nist import NOT_SCORED, StmLine, split_stm_line

__all__ = ["NOT_SCORED", "StmLine", "split_stm_line"]
