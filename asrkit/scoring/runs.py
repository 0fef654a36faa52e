"""`asrkit runs`: a table of training runs with their WERs and differing settings, and the means over seeds.

It reads only the text files of each `exp/` folder, so it needs no torch.
"""

from __future__ import annotations

import logging
import os
import re
import statistics
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from asrkit.core.errors import AsrkitError, some, suggestion
from asrkit.core.exp_folder import ExpFolder, checkpoint_digest
from asrkit.core.settings import format_value, positional
from asrkit.core.starts import STARTS, read_starts
from asrkit.core.textfile import read_json, read_text
from asrkit.core.upgrade import upgrade_run_settings

_SETTINGS = "hparams.yml"
_DISAGREEMENT = "disagreement with the teacher"
_FOLDERS_OF_A_RUN = {"decode", "archive", "superseded", "ranks", "tensorboard"}
_UNCOMPARED_TRAINING = re.compile(
    r"exp_dir|origin|start_epoch|from_checkpoint|dry_run|gpu_memory|num_(threads|workers|proc)|nodes|(node|local)_rank"
    r"|master_.*|timeout|log_interval|tensorboard|save_every_.*|keep_last|archive"
)
"""Settings for where a run is kept, how it is launched and what it logs. They do not change the model."""
_UNCOMPARED_DECODING = re.compile(
    r"exp_dir|version|epoch|avg|method|test_sets|cer|write_lattices|confidences|compare_with|num_threads"
    r"|max_duration|batch_size|checkpoint.*|condition.*|.*_(scale|scales|penalty)"
)
"""Settings that the folder's name gives or that leave the WER alone, and the scales, which are tuned for each run."""
_BOOKKEEPING = ("version", "compare_with", "checkpoint", "checkpoint_digest")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunsConfig:
    """Compare training runs: their WERs, the settings that differ, and the mean and spread over seeds."""

    folders: tuple[Path, ...] = positional("FOLDER")
    """Each is a run's exp/ folder, or a folder that holds runs at any depth."""
    ignore: tuple[str, ...] = ()
    """Settings to leave out of the comparison, such as commit. Runs that differ only in these and the seed are
    averaged."""

    def run(self) -> None:
        print(compare_runs(self.folders, self.ignore))


class _Decoding(NamedTuple):
    name: str
    """The folder in exp/decode/, such as epoch-20-1best."""
    settings: dict[str, Any]
    wers: dict[str, float]
    """By test set, in percent. A set of a teacher's labels has a column of its own, which says so."""
    is_stale: bool = False
    """Whether training has since replaced its checkpoint, as it does last.pt and best_model.pt."""


@dataclass
class _TrainingRun:
    folder: Path
    settings: dict[str, Any] = field(default_factory=dict)
    decodings: list[_Decoding] = field(default_factory=list)
    epochs: str = "-"
    is_finished: bool = False
    damage: list[str] = field(default_factory=list)

    @property
    def state(self) -> str:
        if self.damage:
            return "damaged"
        if not self.is_finished:
            return "unfinished"
        return "finished" if any(not each.is_stale for each in self.decodings) else "not decoded"


def _find_runs(folder: Path) -> Iterator[Path]:
    """Yield `folder` if it is a run, and the runs below it. Links to folders are followed, each folder once."""
    seen = set()
    for parent, children, files in os.walk(folder, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in seen or "corpus.json" in files:  # a prepared data/ folder is large, and holds no run
            children.clear()
            continue
        seen.add(real_path)
        if _SETTINGS in files or "last.pt" in files:
            yield Path(parent)
            children[:] = set(children) - _FOLDERS_OF_A_RUN
        children[:] = sorted(name for name in children if not name.startswith("."))


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(read_text(path))
    except yaml.YAMLError:
        settings = None
    if not isinstance(settings, dict) or not isinstance(settings.get("num_epochs"), int):
        raise AsrkitError(f"{path} does not hold a run's settings.")
    settings = upgrade_run_settings(settings)
    if not settings.get("use_ali_model"):
        settings.pop("ali_model_dir", None)  # its default differs between checkouts
    return {key: value for key, value in settings.items() if not _UNCOMPARED_TRAINING.fullmatch(str(key))}


def _code_versions(starts: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return the commit, script and plugins as settings. If the starts had different ones, all are listed."""

    def commit(code: Mapping[str, Any]) -> str:
        name = (code["commit"] or "")[:7] or code["version"] or "unknown"
        return f"{name}+{code['uncommitted_changes'][:7]}" if code.get("uncommitted_changes") else name

    def files(entries: Sequence[Mapping[str, Any]]) -> str:
        return (
            "+".join(f"{Path(each['path']).name}@{str(each['sha256'])[:7]}" for each in entries if each)
            or "none"
        )

    versions = {
        "commit": [commit(start["asrkit"]) for start in starts],
        "script": [files([start["script"]]) for start in starts],
        "plugins": [files(start["plugins"]) for start in starts],
    }
    return {key: ",".join(dict.fromkeys(values)) or "unknown" for key, values in versions.items()}


def _read_training(run: _TrainingRun) -> None:
    folder = run.folder
    run.settings = _read_settings(folder / _SETTINGS)
    names = os.listdir(folder)
    matches = (re.fullmatch(r"epoch-(\d+)(-info|\.pt)", name) for name in names)
    epochs_done = max((int(match[1]) for match in matches if match), default=0)
    run.epochs = f"{epochs_done}/{run.settings['num_epochs']}"
    starts = read_starts(folder)
    try:
        # A start at step 0 begins the run again, so the earlier starts had no part in its model.
        first = max((index for index, start in enumerate(starts) if start["step"] == 0), default=0)
        run.settings |= _code_versions(starts[first:])
        if starts:
            run.settings["world_size"] = starts[-1]["ranks"]
    except (LookupError, TypeError, AttributeError):
        raise AsrkitError(f"{folder / STARTS} has an incomplete entry.") from None
    # train.py keeps the earlier settings under this name when a start changes them.
    matches = (re.fullmatch(r"hparams-until-step-([1-9]\d*)\.yml", name) for name in names)
    changed_at = sorted(int(match[1]) for match in matches if match)
    run.settings["settings_changed_at_step"] = changed_at or None
    run.is_finished = epochs_done >= run.settings["num_epochs"] or bool(
        starts and "finished_at_step" in starts[-1]
    )
    last_path = ExpFolder(folder).last_path
    if last_path.exists() and not zipfile.is_zipfile(last_path):
        raise AsrkitError(f"{last_path} is truncated or damaged.")


def _read_decoding_settings(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    if not isinstance(stored, dict):
        raise AsrkitError(f"{path} does not hold decode.py's settings.")
    return stored


def _read_decoding(folder: Path, training: Mapping[str, Any]) -> _Decoding:
    wers = {}
    for path in sorted(folder.glob("summary-*.txt")):
        match = re.match(rf"(WER|{_DISAGREEMENT}) (\d+\.\d+)", read_text(path))
        if not match:
            raise AsrkitError(f"{path} does not begin with a WER.")
        name = path.stem.removeprefix("summary-")
        wers[name if match[1] == "WER" else f"{name} ({_DISAGREEMENT})"] = float(match[2])
    path = folder / "settings.json"
    stored = _read_decoding_settings(path) if wers and path.exists() else {}
    if "data_dir" in stored and stored["data_dir"] == training.get("data_dir"):
        stored["data_dir"] = "same"
    settings = {
        f"decode.{key}": value for key, value in stored.items() if not _UNCOMPARED_DECODING.fullmatch(key)
    }
    checkpoint = folder.parents[1] / Path(str(stored.get("checkpoint"))).name
    is_stale = zipfile.is_zipfile(checkpoint) and checkpoint_digest(checkpoint) != stored.get(
        "checkpoint_digest"
    )
    return _Decoding(folder.name, settings, wers, is_stale)


def _read_run(folder: Path) -> _TrainingRun:
    """Read what can be read of a run, and note the rest in its `damage`."""
    run = _TrainingRun(folder)
    try:
        _read_training(run)
    except AsrkitError as error:
        run.damage.append(str(error))
    for results in sorted(folder.glob("decode/[!.]*/")):
        try:
            decoding = _read_decoding(results, run.settings)
            run.decodings += [decoding] if decoding.wers else []
        except AsrkitError as error:
            run.damage.append(str(error))
    return run


def _differing_keys(all_settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys with several values. A key that only some runs have, such as an encoder's, is no difference."""
    values = defaultdict(set)
    for settings in all_settings:
        for key, value in settings.items():
            values[key].add(format_value(value))
    return [key for key in values if len(values[key]) > 1]


def differing_settings(first: Path, second: Path) -> list[tuple[str, str, str]]:
    """Return each setting in which two folders of decode.py's results differ, or their runs, with its two values."""
    both = []
    for folder in (first, second):
        stored = folder / "settings.json"
        run = folder.resolve().parent.parent / _SETTINGS
        decoding = _read_decoding_settings(stored) if stored.is_file() else {}
        training = _read_settings(run) if run.is_file() else {}
        both.append(
            {key: value for key, value in decoding.items() if key not in _BOOKKEEPING}
            | {f"{key} (training)": value for key, value in training.items()}
        )
    return [(key, format_value(both[0][key]), format_value(both[1][key])) for key in _differing_keys(both)]


def _format_settings(settings: Mapping[str, Any], keys: Collection[str]) -> str:
    return " ".join(f"{key}={format_value(settings[key]) or 'none'}" for key in keys if key in settings)


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _seed_rows(
    runs: Sequence[_TrainingRun], keys: Sequence[str], test_sets: Sequence[str]
) -> Iterator[list[str]]:
    """Yield a row for each decoding of finished runs that differ only in the seed. Each seed counts once."""
    other_keys = [key for key in keys if key != "seed"]
    groups: dict[tuple[str, str], dict[str, dict[str, float]]] = defaultdict(dict)
    for run in runs:
        for decoding in run.decodings:
            if run.state != "finished" or decoding.is_stale:
                continue
            # decode.py moves earlier results to NAME-DIGEST.
            name = re.sub(r"-[0-9a-f]{8}$", "", decoding.name)
            wers_by_seed = groups[name, _format_settings(run.settings | decoding.settings, other_keys)]
            seed = str(run.settings.get("seed"))
            wers_by_seed[seed] = decoding.wers | wers_by_seed.get(seed, {})
    for (name, settings), wers_by_seed in groups.items():
        if len(wers_by_seed) < 2:
            continue
        cells = []
        for test_set in test_sets:
            wers = [each[test_set] for each in wers_by_seed.values() if test_set in each]
            cell = f"{statistics.mean(wers):.2f} ± {statistics.stdev(wers):.2f}" if len(wers) > 1 else "-"
            cells.append(f"{cell} ({len(wers)} seeds)" if 1 < len(wers) < len(wers_by_seed) else cell)
        yield [",".join(wers_by_seed), name, *cells, settings]


def _read_runs(roots: Sequence[Path]) -> list[_TrainingRun]:
    folders: dict[Path, Path] = {}
    without_runs = []
    for root in roots:
        if not root.exists():
            raise AsrkitError(
                f"{root} does not exist. Give an --exp-dir of train.py, or a folder that holds some."
            )
        found = list(_find_runs(root))
        without_runs += [] if found else [root]
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    message = f"there is no run in {some(without_runs)}: a run is a folder with the {_SETTINGS} that train.py writes."
    if not folders:
        raise AsrkitError(f"{message} Give another folder.")
    if without_runs:  # a pattern such as exp* may match logs too
        _log.warning(message)
    return [_read_run(folder) for folder in folders.values()]


def compare_runs(folders: Sequence[Path], ignore: Collection[str] = ()) -> str:
    """Return the table of the runs in `folders`, the table of means over seeds, and the list of damaged files."""
    runs = _read_runs(folders)
    decodings = [decoding for run in runs for decoding in run.decodings]
    all_settings = [run.settings for run in runs] + [decoding.settings for decoding in decodings]
    known = {key for settings in all_settings for key in settings}
    ignored = {key.replace("-", "_") for key in ignore}
    if unknown := sorted(ignored - known):
        key = unknown[0]
        raise AsrkitError(
            f'--ignore names "{key}", which is not compared in these runs.{suggestion(key, known)}'
        )
    keys = [key for key in _differing_keys(all_settings) if key not in ignored]
    test_sets = sorted({name for decoding in decodings for name in decoding.wers})

    rows = [["run", "epochs", "state", "decoding", *test_sets, "settings that differ" if keys else ""]]
    for run in runs:
        for decoding in run.decodings or [_Decoding("-", {}, {})]:
            wers = [f"{decoding.wers[name]:.2f}" if name in decoding.wers else "-" for name in test_sets]
            settings = _format_settings(run.settings | decoding.settings, keys)
            name = f"{decoding.name} (stale)" if decoding.is_stale else decoding.name
            rows.append([str(run.folder), run.epochs, run.state, name, *wers, settings])
    sections = [_format_table(rows)]
    if seed_rows := list(_seed_rows(runs, keys, test_sets)):
        header = ["seeds", "decoding", *test_sets, "settings" if any(row[-1] for row in seed_rows) else ""]
        mean = "Mean" if any(_DISAGREEMENT in name for name in test_sets) else "Mean WER"
        sections.append(f"{mean} ± standard deviation over seeds\n" + _format_table([header, *seed_rows]))
    if damage := [line for run in runs for line in run.damage]:
        sections.append("\n".join(["Damaged", *damage]))
    return "\n\n".join(sections)
