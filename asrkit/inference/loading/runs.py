"""TEMPORARY re-exports."""
# ruff: noqa

from typing import Any
from asrkit.inference.locating import choose_checkpoint as choose_checkpoint
from asrkit.inference.loading.trained_model import TrainedModel


def load_run(exp: Any, epoch: str, avg: int) -> Any:
    return TrainedModel.load(choose_checkpoint(exp, epoch), avg), f"epoch-{epoch}-avg-{avg}"
