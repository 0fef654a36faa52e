"""Writing the `exp/` folder: checkpoints, settings and the metrics of each validation."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.checkpoint import (
    DamagedCheckpoint,
    differences,
    load_checkpoint,
    peek_checkpoint,
    save_checkpoint,
)
from asrkit.core.errors import AsrkitError
from asrkit.core.exp_folder import ExpFolder, position_in_run
from asrkit.core.outputs import RECORD, OutputFolder
from asrkit.core.settings import bounded
from asrkit.core.upgrade import check_resumable, is_unrecorded_run
from asrkit.training.curves import draw_curves

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavingConfig:
    save_every_epochs: int = bounded(1, 1)
    """Write epoch-N.pt for multiples of this and for the final epoch. last.pt is written after every epoch."""
    save_every_steps: int | None = bounded(None, 1)
    """Also write last.pt after multiples of this many updates."""
    save_every_minutes: float = bounded(15.0, 0)
    """Also write last.pt when the last checkpoint is this old; 0 never does."""
    keep_last: int | None = bounded(None, 1)
    """Delete all but this many of the newest epochs' checkpoints. By default all are kept."""
    best_by: str = "loss"
    """The validation metric that chooses best_model.pt: loss, wer, cer or one of the task's own."""
    archive: bool = False
    """When training stops, copy last.pt and best_model.pt to archive/<date and time>/."""
    valid_every_steps: int | None = bounded(None, 0)
    """Also validate, choose best_model.pt and write last.pt after multiples of this many updates; 0 never does.
    By default 5,000 where an epoch has more, and otherwise never."""


@dataclass
class Progress:
    epoch: int = 1
    """The epoch under way, or about to begin."""
    position: int = 0
    """The batches of that epoch that have been trained on."""
    batches: int = 0
    """The number of batches in that epoch."""
    step: int = 0
    """Updates since the run began."""
    best_epoch: int = 0
    best_loss: float = math.inf
    """The lowest value of the validation metric `best_by`, negated if higher is better."""
    best_by: str = "loss"
    seconds: float = 0.0
    """Time spent in training and validation."""
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    """The sums of this epoch's losses, metrics and tallies so far."""
    bad_steps: int = 0
    """Steps skipped since the last good one."""
    valid_step: int = 0
    """The step after which the model was last validated."""
    best_step: int = 0
    """The step of the best model, which lies in `best_epoch` or at its end."""


@dataclass(frozen=True)
class Experiment(ExpFolder):
    """An `exp/` folder as training writes it."""

    def _outputs(self) -> OutputFolder:
        """If the folder holds a run, its unrecorded checkpoints and metrics count as written by asrkit."""
        holds_run = (self.folder / RECORD).exists() or self.last_path.is_file() or bool(self.epochs())
        holds_run = holds_run or is_unrecorded_run(self.settings_path)
        return OutputFolder(self.folder, "--exp-dir", by_earlier_release=lambda _: holds_run)

    def check_replaceable(self) -> None:
        """Refuse a folder in which training would replace a file that the user has made or changed."""
        metrics = [*self.folder.glob("epoch-*-info"), *self._step_info_paths(), self._best_info_path]
        self._outputs().check(self.settings_path, self.curves_path, self.best_path, *metrics)

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        with self._outputs().writing(self.settings_path):
            write_yaml(self.settings_path, settings)

    def _load_newest_undamaged(self) -> tuple[Path | None, dict[str, Any] | None]:
        """Return the latest checkpoint. A damaged one gives a warning, or an error if all are damaged."""
        undamaged = []
        damaged = []
        epochs_newest_first = [self.epoch_path(epoch) for epoch in reversed(self.epochs())]
        for candidates in (epochs_newest_first, [self.last_path]):
            for path in filter(Path.is_file, candidates):
                try:
                    undamaged.append((path, load_checkpoint(path)))
                    break
                except DamagedCheckpoint as error:
                    damaged.append(error)
        if damaged and not undamaged:
            raise damaged[0]
        for problem in damaged:
            _log.warning(
                f"{problem.path} is truncated or damaged, so the newest undamaged checkpoint is used"
            )
        return max(undamaged, key=lambda pair: position_in_run(pair[1]), default=(None, None))

    def starting_point(
        self, start_epoch: int | None, from_checkpoint: Path | bool | None, identity: Mapping[str, Any]
    ) -> tuple[Path | None, dict[str, Any] | None]:
        """Return the checkpoint to continue from. It must be of the same model, loss and data."""
        if isinstance(from_checkpoint, Path):
            path: Path | None = from_checkpoint
            checkpoint: dict[str, Any] | None = load_checkpoint(from_checkpoint)
        elif start_epoch:
            path = self.trained_epoch(start_epoch - 1) if start_epoch > 1 else None
            checkpoint = load_checkpoint(path) if path else None
        else:
            path, checkpoint = self._load_newest_undamaged()
            if path is None and from_checkpoint:
                raise AsrkitError(
                    f"{self.folder} holds no checkpoint. Correct --exp-dir, or leave out --from-checkpoint."
                )
        if path is None or checkpoint is None:
            return None, None
        check_resumable(checkpoint, path)
        stored = checkpoint["identity"]
        changed = differences(stored, identity)
        if changed:
            lines = "".join(f"\n  {key}: was {stored[key]}, now {identity[key]}" for key in changed)
            raise AsrkitError(
                f"{path} belongs to a different run:{lines}\nTo continue that run, restore those settings, for example "
                "with its hparams.yml as --conf. Otherwise give another --exp-dir."
            )
        return path, checkpoint

    def rewind(self, progress: Progress, start: Mapping[str, Any] | None) -> None:
        """Move what is later than the checkpoint `start` aside, so that it is never resumed, averaged or compared."""
        files = self._files_after(progress)
        results = [
            folder
            for path in files
            if path.suffix == ".pt"
            for folder in self.folder.glob(f"decode/{path.stem}-*/")
        ]
        later = [path for path in files + results if path.exists()]
        if later:
            aside = self._dated_folder("superseded")
            for path in later:
                path.rename(aside / path.name)
            _log.info(f"moved the later checkpoints to {aside}")

        best_checkpoint = self.epoch_path(progress.best_epoch)
        best_info = self._info_path(progress.best_epoch)
        if not self.best_path.exists() and best_checkpoint.is_file() and best_info.is_file():
            info = _read_yaml(best_info)
            if progress.best_step == info["step"]:  # a mid-epoch best model has no epoch-N.pt
                self._save_best(load_checkpoint(best_checkpoint), info)
        if not self.best_path.exists():
            progress.best_epoch = 0
            progress.best_step = 0
            progress.best_loss = math.inf
        if start:
            save_checkpoint(self.last_path, {**start, "progress": dataclasses.asdict(progress)})

    def _files_after(self, progress: Progress) -> list[Path]:
        """Return the paths that may hold a later state than `progress`."""
        paths = [self.last_path]
        for epoch in self._recorded_epochs():
            if epoch >= progress.epoch:
                paths += [self.epoch_path(epoch), self._script_path(epoch), self._info_path(epoch)]
        paths += [path for path in self._step_info_paths() if _read_yaml(path)["step"] > progress.step]
        if self._best_info_path.is_file() and _read_yaml(self._best_info_path)["step"] > progress.step:
            paths += [self.best_path, self._best_info_path]
        return paths

    def _dated_folder(self, name: str) -> Path:
        folder = self.folder / name / datetime.now().strftime("%Y%m%d-%H%M%S-%f")
        folder.mkdir(parents=True)
        return folder

    @property
    def curves_path(self) -> Path:
        return self.folder / "curves.png"

    def _script_path(self, epoch: int) -> Path:
        return self.folder / f"epoch-{epoch}-script.pt"

    def epoch_infos(self) -> list[dict[str, Any]]:
        """Return the metrics of each finished epoch, in order."""
        paths = map(self._info_path, sorted(self._recorded_epochs()))
        return [_read_yaml(path) for path in paths if path.is_file()]

    def _info_path(self, epoch: int) -> Path:
        return self.folder / f"epoch-{epoch}-info"

    def _step_info_paths(self) -> list[Path]:
        """Return the files with the metrics of the validations within epochs."""
        return list(self.folder.glob("step-*-info"))

    @property
    def _best_info_path(self) -> Path:
        return self.folder / "best-epoch-info"

    def _recorded_epochs(self) -> list[int]:
        """Return the epochs that have a checkpoint or metrics, in order."""
        matches = (
            re.fullmatch(r"epoch-(\d+)(-info|\.pt)", path.name) for path in self.folder.glob("epoch-*")
        )
        return sorted({int(match[1]) for match in matches if match})

    def _save_best(self, contents: Mapping[str, Any], info: Mapping[str, Any]) -> None:
        save_checkpoint(self.best_path, contents)
        write_yaml(self._best_info_path, info)

    def save(
        self,
        contents: Mapping[str, Any],
        progress: Progress,
        info: Mapping[str, Any],
        config: SavingConfig,
        final: bool,
    ) -> None:
        """Write the checkpoints. Those to resume from come last, so a rerun after a kill rewrites the others.

        `info` holds the metrics of the validation that has just been made, if any.
        """
        contents = {**contents, "progress": dataclasses.asdict(progress)}
        if info:
            epoch = info["epoch"]
            has_ended = epoch < progress.epoch
            write_yaml(
                self._info_path(epoch) if has_ended else self.folder / f"step-{progress.step}-info", info
            )
            if progress.best_step == progress.step:
                self._save_best(contents, info)
            if has_ended and (final or epoch % config.save_every_epochs == 0):
                save_checkpoint(self.epoch_path(epoch), contents)
        save_checkpoint(self.last_path, contents)
        if config.keep_last:
            for epoch in self.epochs()[: -config.keep_last]:
                self.epoch_path(epoch).unlink(missing_ok=True)
                self._script_path(epoch).unlink(missing_ok=True)

    def draw(self) -> None:
        infos = self.epoch_infos() + [_read_yaml(path) for path in self._step_info_paths()]
        if infos:
            best = _read_yaml(self._best_info_path) if self._best_info_path.is_file() else None
            with self._outputs().writing(self.curves_path):
                draw_curves(self.curves_path, sorted(infos, key=lambda info: info["step"]), best)

    def complete(self) -> None:
        """Write a finished run's last.pt and curves, if a kill or a full disk came after its final epoch-N.pt."""
        newest = self.newest()
        if newest is not None and newest != self.last_path and not self._last_is_at(newest):
            with atomic_path(self.last_path) as partial:
                shutil.copyfile(newest, partial)
        if not self.curves_path.exists():
            self.draw()

    def _last_is_at(self, other: Path) -> bool:
        try:
            position = position_in_run(peek_checkpoint(self.last_path))
        except (FileNotFoundError, DamagedCheckpoint):
            return False
        return position == position_in_run(peek_checkpoint(other))

    def finish(self, config: SavingConfig) -> None:
        """Draw the curves, and archive the checkpoints if that is asked for."""
        self.draw()
        if config.archive:
            folder = self._dated_folder("archive")
            for path in filter(Path.exists, (self.last_path, self.best_path)):
                with atomic_path(folder / path.name) as partial:
                    shutil.copyfile(path, partial)


def _read_yaml(path: Path) -> Any:
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def write_yaml(path: Path, values: Mapping[str, Any]) -> None:
    write_lines(path, [yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True).rstrip()])
