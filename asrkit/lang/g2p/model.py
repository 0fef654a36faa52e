"""Joined into asrkit.lang.lexicon.g2p."""

from asrkit.lang.lexicon.g2p import G2P_FILE, MOST_LETTERS, G2p

__all__ = ["G2P_FILE", "MOST_LETTERS", "G2p"]
