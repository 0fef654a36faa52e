"""decode.py: from a checkpoint to a word error rate."""
