"""The `exp/` folder: where a run stands, and the files that record it."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from asrkit.core.atomic import write_lines
from asrkit.core.checkpoint import load_checkpoint, save_checkpoint
from asrkit.core.errors import AsrkitError

_log = logging.getLogger(__name__)


@dataclass
class Progress:
    epoch: int = 1
    """The epoch under way, or about to begin."""
    position: int = 0
    """The batches of that epoch that have been trained on."""
    batches: int = 0
    """How many it had."""
    step: int = 0
    """Updates since the run began."""
    best_epoch: int = 0
    best_loss: float = math.inf
    seconds: float = 0.0
    """Time spent in training and validation."""


@dataclass(frozen=True)
class Experiment:
    folder: Path

    @property
    def best_path(self) -> Path:
        return self.folder / "best_model.pt"

    @property
    def unfinished_path(self) -> Path:
        """The checkpoint of a run that stopped within an epoch."""
        return self.folder / "last.pt"

    def epoch_path(self, epoch: int) -> Path:
        return self.folder / f"epoch-{epoch}.pt"

    def epochs(self) -> list[int]:
        matches = (re.fullmatch(r"epoch-(\d+)\.pt", path.name) for path in self.folder.glob("epoch-*.pt"))
        return sorted(int(match[1]) for match in matches if match)

    def trained_epoch(self, epoch: int) -> Path:
        if not self.epoch_path(epoch).is_file():
            epochs = self.epochs()
            if not epochs:
                stopped = ", or use --epoch last" if self.unfinished_path.is_file() else ""
                raise AsrkitError(
                    f"{self.folder} has no trained epoch. Run train.py, or check --exp-dir{stopped}."
                )
            whole = len(epochs) == epochs[-1] - epochs[0] + 1 > 1
            there = f"{epochs[0]} to {epochs[-1]}" if whole else ", ".join(map(str, epochs))
            raise AsrkitError(
                f"{self.folder} has no epoch {epoch}, only {there}. Choose one of those, or train further."
            )
        return self.epoch_path(epoch)

    def newest(self) -> Path | None:
        """Return the checkpoint that is furthest on, if there is any."""
        last = max(self.epochs(), default=0)
        if (
            self.unfinished_path.is_file()
            and load_checkpoint(self.unfinished_path)["progress"]["epoch"] > last
        ):
            return self.unfinished_path
        return self.epoch_path(last) if last else None

    def starting_point(self, start_epoch: int | None, identity: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the checkpoint to continue from. It must be of the same model, loss and data."""
        path = (
            self.newest()
            if start_epoch is None
            else self.trained_epoch(start_epoch - 1)
            if start_epoch > 1
            else None
        )
        if path is None:
            return None
        checkpoint = load_checkpoint(path)
        stored = checkpoint["identity"]
        # A key that one side lacks belongs to another release, or follows from one that does differ.
        if changed := [key for key in identity if key in stored and stored[key] != identity[key]]:
            lines = "".join(f"\n  {key}: was {stored[key]}, now {identity[key]}" for key in changed)
            raise AsrkitError(
                f"{path} belongs to a different run:{lines}\nRestore those to continue it, or give another --exp-dir."
            )
        return checkpoint

    def rewind(self, epoch: int, best_epoch: int) -> None:
        """Move aside whatever was trained from `epoch` on, so that it is neither resumed nor averaged."""
        later = [
            path for n in self.epochs() if n >= epoch for path in (self.epoch_path(n), self._info_path(n))
        ]
        later += [self.unfinished_path, *([self.best_path, self._best_info_path] if later else [])]
        if not (later := [path for path in later if path.exists()]):
            return
        aside = self.folder / f"superseded-{time.strftime('%Y%m%d-%H%M%S')}"
        aside.mkdir(exist_ok=True)
        for path in later:
            path.rename(aside / path.name)
        _log.info(f"moved the checkpoints from epoch {epoch} on to {aside}")
        if self.epoch_path(best_epoch).is_file() and self._info_path(best_epoch).is_file():
            info = yaml.safe_load(self._info_path(best_epoch).read_text(encoding="utf-8"))
            self._save_best(load_checkpoint(self.epoch_path(best_epoch)), info)

    def _info_path(self, epoch: int) -> Path:
        return self.folder / f"epoch-{epoch}-info"

    @property
    def _best_info_path(self) -> Path:
        return self.folder / "best-epoch-info"

    def _save_best(self, contents: Mapping[str, Any], info: Mapping[str, Any]) -> None:
        save_checkpoint(self.best_path, {key: value for key, value in contents.items() if key != "sync"})
        write_yaml(self._best_info_path, info)

    def save_epoch(
        self, epoch: int, contents: Mapping[str, Any], progress: Progress, info: Mapping[str, Any]
    ) -> None:
        """The epoch's own checkpoint comes last: until it exists, a rerun does the epoch again."""
        contents = {**contents, "progress": dataclasses.asdict(progress)}
        write_yaml(self._info_path(epoch), info)
        if progress.best_epoch == epoch:
            self._save_best(contents, info)
        save_checkpoint(self.epoch_path(epoch), contents)
        self.unfinished_path.unlink(missing_ok=True)

    def save_unfinished(self, contents: Mapping[str, Any], progress: Progress) -> None:
        save_checkpoint(self.unfinished_path, {**contents, "progress": dataclasses.asdict(progress)})


def write_yaml(path: Path, values: Mapping[str, Any]) -> None:
    write_lines(path, [yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True).rstrip()])
