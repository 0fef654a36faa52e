"""Which checkpoint of a run is meant, and loading it."""

from __future__ import annotations

import logging
import os
from pathlib import Path

import torch

from asrkit.core.checkpoint import load_averaged, peek_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.core.exp_folder import ExpFolder, position_in_run
from asrkit.data.data_dir import DataDir
from asrkit.inference.loading.locating import locate_model
from asrkit.inference.loading.neural_lms import HubLm, OwnLm, exported_lm
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.models.language.causal_lm import CausalLm

_log = logging.getLogger(__name__)


def choose_checkpoint(exp_dir: Path, epoch: str) -> Path:
    """Return the checkpoint that `epoch` names: a number, "best" or "last". Say which the last two are."""
    run = ExpFolder(exp_dir)
    wanted = epoch.lower()
    if wanted.isdecimal():
        return run.trained_epoch(int(wanted))
    if wanted not in ("best", "last"):
        raise AsrkitError(f'--epoch must be a number, best or last, not "{epoch}".')
    path = run.newest() if wanted == "last" else None
    if path is None:
        path = run.best_path if run.best_path.is_file() else run.trained_epoch(0)
    _log.info(f"taking {path}, the run's {wanted} checkpoint")
    return path


def load_run(
    exp_dir: Path, epoch: str, avg: int = 1, device: torch.device | None = None
) -> tuple[TrainedModel, str]:
    """Return the mean of the `avg` epochs that end with `epoch`, and a name for it."""
    last = choose_checkpoint(exp_dir, epoch)
    paths = [last]
    name = last.stem
    if avg > 1:
        next_epoch, batches_done = position_in_run(peek_checkpoint(last))
        number = next_epoch if batches_done else next_epoch - 1
        if avg > number:
            raise AsrkitError(
                f"--avg {avg} reaches back before epoch 1. Ending at epoch {number}, it can be at most that."
            )
        earlier = [ExpFolder(exp_dir).trained_epoch(each) for each in range(number - avg + 1, number)]
        paths = [*earlier, last]
        name += f"-avg-{avg}"
    checkpoint = load_averaged(paths)
    if "tokens" not in checkpoint:
        raise AsrkitError(f"{last} holds no speech model. Give the folder of a speech recipe's run.")
    return TrainedModel(checkpoint, str(last), device), name


def load_neural_lm(path: Path, device: torch.device) -> CausalLm:
    """Return the LM that `--neural-lm` names. Of a run that is the best one."""
    location = locate_model(path)
    if location is None:
        raise AsrkitError(
            f"{path} is no run of egs/lm/train.py, no checkpoint and no Hugging Face model. Correct --neural-lm."
        )
    if location.kind == "huggingface":
        return HubLm(location.name, device)
    if location.kind == "export":
        return exported_lm(location.path, device)
    return OwnLm(
        choose_checkpoint(location.path, "best") if location.kind == "run" else location.path, device
    )


def data_dir_of(model: TrainedModel, exp_dir: Path) -> Path:
    """Return the data that a run was trained on: as it lay beside the run, if both have moved, or where it was."""
    stored = Path(model.run_settings["data_dir"])
    from_run = os.path.relpath(stored, model.run_settings["exp_dir"])
    beside = Path(os.path.normpath(exp_dir.resolve() / from_run))
    for folder in (beside, stored):
        if DataDir(folder).sets_path.is_file():
            return folder
    raise AsrkitError(f"{exp_dir} was trained on {stored}, which is no longer there. Give --data-dir.")
