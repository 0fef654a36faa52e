"""Importing and checking users' corpora. Training and decoding never import this package."""
