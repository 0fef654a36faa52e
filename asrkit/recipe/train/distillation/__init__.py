"""Distillation: a small model learns to predict what a large one makes of each frame."""
