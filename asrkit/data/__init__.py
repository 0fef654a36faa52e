"""Corpora, features, augmentation and batches."""

__all__: list[str] = []
