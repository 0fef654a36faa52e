"""What training reads: audio, features, augmentation and batches."""

__all__: list[str] = []
