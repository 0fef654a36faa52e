"""Checking an imported corpus: its audio, its text and its splits."""
