from asrkit.training.optim.config import learning_rate  # noqa: F401
