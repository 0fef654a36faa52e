"""The names of the checkpoints in an `exp/` folder, which training writes and every other command reads."""

from __future__ import annotations

import logging
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint

_log = logging.getLogger(__name__)


def position_in_run(checkpoint: Mapping[str, Any]) -> tuple[int, int]:
    """Return the epoch under way or about to begin, and how many of its batches are done."""
    progress = checkpoint["progress"]
    return progress["epoch"], progress["position"]


def checkpoint_digest(path: Path) -> str:
    """Return a digest of a checkpoint from the CRCs that its archive lists. It needs no torch, and is quick."""
    with zipfile.ZipFile(path) as archive:
        return fingerprint([member.CRC for member in archive.infolist()])


@dataclass(frozen=True)
class ExpFolder:
    folder: Path

    @property
    def settings_path(self) -> Path:
        return self.folder / "hparams.yml"

    @property
    def best_path(self) -> Path:
        return self.folder / "best_model.pt"

    @property
    def last_path(self) -> Path:
        """The newest checkpoint, from the end of an epoch or from within one."""
        return self.folder / "last.pt"

    def epoch_path(self, epoch: int) -> Path:
        return self.folder / f"epoch-{epoch}.pt"

    def epochs(self) -> list[int]:
        """Return the epochs that have an epoch-N.pt, in order."""
        matches = (re.fullmatch(r"epoch-(\d+)\.pt", path.name) for path in self.folder.glob("epoch-*.pt"))
        return sorted(int(match[1]) for match in matches if match)

    def has_checkpoint(self) -> bool:
        return self.last_path.is_file() or self.best_path.is_file() or bool(self.epochs())

    def trained_epoch(self, epoch: int) -> Path:
        """Return the checkpoint of `epoch`, which must exist."""
        if self.epoch_path(epoch).is_file():
            return self.epoch_path(epoch)
        epochs = self.epochs()
        if not epochs:
            stopped = ", or use --epoch last" if self.last_path.is_file() else ""
            raise AsrkitError(
                f"{self.folder} has no trained epoch. Run train.py, or check --exp-dir{stopped}."
            )
        is_range = len(epochs) > 1 and epochs == list(range(epochs[0], epochs[-1] + 1))
        there = f"{epochs[0]} to {epochs[-1]}" if is_range else ", ".join(map(str, epochs))
        raise AsrkitError(
            f"{self.folder} has no epoch {epoch}, only {there}. Choose one of those, or train further."
        )

    def newest(self) -> Path | None:
        """Return the latest checkpoint, or None: the last epoch-N.pt, unless last.pt is later than that.

        A damaged last.pt is skipped with a warning, if there is an epoch-N.pt.
        """
        from asrkit.core.checkpoint import DamagedCheckpoint, peek_checkpoint  # they need torch

        epoch = max(self.epochs(), default=0)
        newest_epoch = self.epoch_path(epoch) if epoch else None
        if not self.last_path.is_file():
            return newest_epoch
        try:
            position = position_in_run(peek_checkpoint(self.last_path))
        except DamagedCheckpoint:
            if newest_epoch is None:
                raise
            _log.warning(f"{self.last_path} is truncated or damaged, so {newest_epoch.name} is used")
            return newest_epoch
        return self.last_path if position > (epoch + 1, 0) else newest_epoch
