"""Forced alignment of a known text."""
