"""Saving the state that differs between ranks, in exp/ranks/. Each rank writes its own file, and sends nothing."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from asrkit.core.checkpoint import load_checkpoint, save_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.training.sync import Strategy

_FOLDER = "ranks"
_log = logging.getLogger(__name__)


def save_states(folder: Path, sync: Strategy) -> dict[str, Any]:
    """Write every rank's file, and return the checkpoint's `sync` entry."""
    ranks = sync.ranks
    name = None
    if sync.has_rank_state():
        name = ranks.fresh_name()
        save_checkpoint(folder / _FOLDER / name / f"{ranks.rank}.pt", sync.state_dict())
        ranks.barrier()
    return {
        "optimizer": sync.optimizer.state_dict(),
        "world_size": ranks.world_size,
        "layout": sync.layout,
        "states": name,
    }


def delete_older_states(folder: Path, entry: Mapping[str, Any]) -> None:
    for states in (folder / _FOLDER).glob("*"):
        if states.name != entry["states"]:
            shutil.rmtree(states)


def load_states(folder: Path, entry: Mapping[str, Any], sync: Strategy) -> None:
    """Restore what `save_states` wrote. If that is impossible, every rank continues from the saved model."""
    sync.optimizer.load_state_dict(entry["optimizer"])
    reason = _restore_own_state(folder, entry, sync)
    if reason:
        _log.warning(f"{reason}, so the run continues from the saved model, but not bit-exactly")


def _restore_own_state(folder: Path, entry: Mapping[str, Any], sync: Strategy) -> str:
    """Restore this rank's own state and return "", or return why it cannot be restored."""
    ranks = sync.ranks
    world_size = entry["world_size"]
    if world_size != ranks.world_size:
        return f"the run had {world_size} rank(s) and now has {ranks.world_size}"
    layout = entry["layout"]
    if layout != sync.layout:
        return f"the strategy was {layout} and is now {sync.layout}"
    if not entry["states"]:
        return ""
    state = None
    with suppress(OSError, AsrkitError):
        state = load_checkpoint(folder / _FOLDER / Path(entry["states"]).name / f"{ranks.rank}.pt")
    on_every_rank = ranks.minimum(state is not None)
    if state is None or not on_every_rank:
        return (
            "this checkpoint's files in ranks/ are damaged or missing (only the newest checkpoint's are kept)"
        )
    sync.load_state_dict(state)
    return ""
