"""Joined into asrkit.lang.text.nist."""

from asrkit.lang.text.nist import Network, first_reading, parse_alternatives, split_trn_line

__all__ = ["Network", "first_reading", "parse_alternatives", "split_trn_line"]
