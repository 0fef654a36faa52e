"""Compilation, CUDA graphs and gradient checkpointing for the encoder."""
