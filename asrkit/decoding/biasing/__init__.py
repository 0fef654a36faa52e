"""Contextual biasing, keyword spotting, and decoding with a grammar."""
