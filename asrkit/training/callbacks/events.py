from asrkit.training.callbacks import Callback  # noqa: F401
