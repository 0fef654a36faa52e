"""The trainer. It knows nothing of speech: a `Task` gives it batches and losses."""

from asrkit.training.callbacks.events import Callback, Run
from asrkit.training.program import RunConfig, fit_main
from asrkit.training.ranks import Ranks
from asrkit.training.sampling import Draw, Sampler, SamplingConfig
from asrkit.training.task import Loss, Task

__all__ = [
    "Callback",
    "Draw",
    "Loss",
    "Ranks",
    "Run",
    "RunConfig",
    "Sampler",
    "SamplingConfig",
    "Task",
    "fit_main",
]
