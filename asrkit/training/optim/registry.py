from asrkit.training.optim.config import OPTIMIZERS, register_optimizer  # noqa: F401
