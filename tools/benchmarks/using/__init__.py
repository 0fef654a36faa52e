"""Benchmarks of what is done with a trained model."""
