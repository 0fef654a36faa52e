"""Filling in the entries of a training checkpoint that earlier releases did not store."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import yaml


def _step_after_epoch(exp_dir: Path, epoch: int) -> int:
    """Return the step at which `epoch` ended, or 0 if `exp_dir` does not record it."""
    try:
        return int(yaml.safe_load((exp_dir / f"epoch-{epoch}-info").read_bytes())["step"])
    except (OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
        return 0


def upgrade_trainer_state(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the checkpoint that was read from `path`, with `plan` and with `best_step` in its `progress`."""
    if "sync" not in checkpoint or "plan" in checkpoint:  # an export's or a rank's file has no "sync"
        return checkpoint
    settings = checkpoint["settings"]
    progress = checkpoint["progress"]
    # Earlier releases planned a run from its first epoch, anew on each start.
    updates = _step_after_epoch(path.parent, 1) or math.ceil(progress["batches"] / settings["accum_grad"])
    return checkpoint | {
        "plan": {"epochs": settings["num_epochs"], "updates_per_epoch": updates},
        "progress": {"best_step": _step_after_epoch(path.parent, progress["best_epoch"])} | progress,
    }
