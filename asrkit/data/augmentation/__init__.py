"""Data augmentation: of features (SpecAugment), of audio (reverberation, noise, codecs), and pauses and splicing."""
