"""train.py: speech as a task for the trainer."""
