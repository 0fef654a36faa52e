"""Checking an imported corpus and splitting it. `check.check_corpus` is the entry point."""
