"""Recognising with the user's own phrases or grammar."""
