"""The trainer. It knows nothing of speech: a `Task` gives it batches and losses."""

from asrkit.training.callbacks import Callback, Run
from asrkit.training.optim.config import register_optimizer
from asrkit.training.optim.weights import Weights
from asrkit.training.program import RunConfig, fit_main
from asrkit.training.ranks import Ranks
from asrkit.training.sampling import Draw, Sampler, SamplingConfig
from asrkit.training.task import Loss, Metric, Task

__all__ = [
    "Callback",
    "Draw",
    "Loss",
    "Metric",
    "Ranks",
    "Run",
    "RunConfig",
    "Sampler",
    "SamplingConfig",
    "Task",
    "Weights",
    "fit_main",
    "register_optimizer",
]
