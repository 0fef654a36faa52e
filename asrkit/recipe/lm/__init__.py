"""egs/lm/train.py: a neural LM on the trainer."""
