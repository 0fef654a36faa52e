"""Tokens, and how words are spelt in them."""
