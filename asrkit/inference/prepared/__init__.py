"""Decoding the sets of a data/ folder, and tuning scales on them."""
