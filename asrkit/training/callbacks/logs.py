from asrkit.training.callbacks import FROM_ANY_RANK, start_logging  # noqa: F401
