"""What each rank holds beside a checkpoint. It writes its own file, so none of it crosses the ranks' link."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from asrkit.core.checkpoint import load_checkpoint, save_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.training.sync.strategy import Strategy

_FOLDER = "ranks"
_log = logging.getLogger(__name__)


def save_states(folder: Path, sync: Strategy) -> dict[str, Any]:
    """Return the checkpoint's `sync` entry, once every rank's file is whole."""
    ranks, name = sync.ranks, None
    if sync.differs():
        name = ranks.fresh_name()
        save_checkpoint(folder / _FOLDER / name / f"{ranks.rank}.pt", sync.state_dict())
        ranks.wait()
    return {
        "optimizer": sync.optimizer.state_dict(),
        "world_size": ranks.world_size,
        "layout": sync.layout,
        "states": name,
    }


def drop_other_states(folder: Path, entry: Mapping[str, Any]) -> None:
    for states in (folder / _FOLDER).glob("*"):
        if states.name != entry["states"]:
            shutil.rmtree(states)


def load_states(folder: Path, entry: Mapping[str, Any], sync: Strategy) -> None:
    """Restore what `save_states` wrote. Where that cannot be, every rank goes on from the saved model."""
    ranks, state = sync.ranks, None
    sync.optimizer.load_state_dict(entry["optimizer"])
    if (before := entry.get("world_size", ranks.world_size)) != ranks.world_size:
        reason = f"the run had {before} rank(s) and now has {ranks.world_size}"
    elif (layout := entry.get("layout", "Ddp")) != sync.layout:
        reason = f"the strategy was {layout} and is now {sync.layout}"
    elif not entry.get("states"):
        return
    else:
        with suppress(OSError, AsrkitError):
            state = load_checkpoint(folder / _FOLDER / Path(entry["states"]).name / f"{ranks.rank}.pt")
        if ranks.least(state is not None) and state is not None:
            sync.load_state_dict(state)
            return
        reason = (
            "the ranks' own states are kept only for the newest checkpoint, and these are gone or damaged"
        )
    _log.warning(f"{reason}, so it continues from the saved model, but not bit-exactly")
