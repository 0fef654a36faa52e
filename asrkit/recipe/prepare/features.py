"""Stage 2 of prepare.sh: the features."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from asrkit.core.atomic import write_json
from asrkit.core.fingerprint import fingerprint
from asrkit.core.progress import readable_size
from asrkit.core.settings import flatten
from asrkit.core.upgrade import drop_later_feature_settings, upgrade_data_format
from asrkit.data.data_dir import FORMAT_VERSION, DataDir
from asrkit.data.extraction import Extraction, Storage
from asrkit.data.features import FeatureConfig
from asrkit.data.speed_copies import SPEED_AFFIX, SPEEDS
from asrkit.data.utterances import read_manifest
from asrkit.recipe.prepare.disk_space import Need, bytes_in, require_space

_MOST_NUMPY_HOURS = 300
"""Hours of training speech. Larger features would not fit the page cache, and training would wait for the disk."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FeatureStage:
    """The settings of stage 2. `PrepareConfig` describes each."""

    features: FeatureConfig
    feature_storage: Storage
    speed_perturb: bool
    speed_copies: Literal["derived", "stored"]
    job: tuple[int, int] | None
    """For one task of a job array: its index, from 0, and the number of tasks."""
    check_disk: bool


def choose_storage(training_hours: float) -> Storage:
    """Return the storage for `--feature-storage auto`."""
    return "lilcom" if training_hours > _MOST_NUMPY_HOURS else "numpy"


def count_training_hours(data: DataDir) -> float:
    paths = [data.require(data.supervisions_path(name), 1) for name in data.sets().train]
    return sum(entry["duration"] for path in paths for entry in read_manifest(path)) / 3600


def _extraction(
    stage: FeatureStage, data: DataDir, name: str, speeds: Sequence[float], derived: Sequence[float] = ()
) -> Extraction:
    recordings = data.require(data.recordings_path(name), 1)
    supervisions = data.require(data.supervisions_path(name), 1)
    # After a dash, an imported set's stamp has the location of data/, on which no feature depends.
    audio_version = data.version(f"manifests/{name}").partition("-")[0]
    settings = drop_later_feature_settings(flatten(stage.features))
    return Extraction(
        manifests=(recordings, supervisions),
        folder=data.features_folder(name),
        conversions=data.conversions,
        version=fingerprint(audio_version, settings, speeds, stage.feature_storage),
        config=stage.features,
        speeds=speeds,
        storage=stage.feature_storage,
        derived_speeds=derived,
        share=stage.job or (0, 1),
    )


def _plan_set(stage: FeatureStage, data: DataDir, name: str, is_training: bool) -> Extraction:
    if not (stage.speed_perturb and is_training):
        return _extraction(stage, data, name, (1.0,))
    supervisions = read_manifest(data.require(data.supervisions_path(name), 1))
    if copy := next(filter(SPEED_AFFIX.search, (entry["id"] for entry in supervisions)), None):
        _log.info(f"  {name} has speed copies already, such as {copy}, and gets no more")
        return _extraction(stage, data, name, (1.0,))
    if stage.speed_copies == "stored":
        return _extraction(stage, data, name, (1.0, *SPEEDS))
    return _extraction(stage, data, name, (1.0,), derived=SPEEDS)


def _check_disk(stage: FeatureStage, data: DataDir, extractions: Sequence[Extraction]) -> None:
    """Stop if the features would not fit. Each set's old features are deleted before its new ones are written."""
    growth = 0
    most_growth = 0
    for extraction in extractions:
        if not extraction.missing:
            continue
        freed = 0 if stage.job else sum(bytes_in(path) for path in extraction.stale_paths())
        growth += extraction.missing_bytes() - freed
        most_growth = max(most_growth, growth)
    if most_growth:
        _log.info(f"  the features will take about {readable_size(most_growth)} more disk")
    need = Need(data.feature_settings_path.parent, most_growth, "features")
    require_space([need], "choose another --data-dir or a smaller --feature-storage")


def _refresh_set(extraction: Extraction, processes: int, data: DataDir, name: str) -> None:
    def build() -> str:
        upgrade_data_format(data.sets_path, FORMAT_VERSION)
        extraction.finish(processes, data.cuts_path(name))
        config = extraction.config
        summary = f"{config.size} × {config.feature_type} at speed {', '.join(map(str, extraction.speeds))}"
        if extraction.derived_speeds:
            summary += f"; {' and '.join(map(str, extraction.derived_speeds))} are made as they are read"
        return summary

    step = f"features/{name}"
    if extraction.missing or not extraction.folder.is_dir():
        data.mark_stale(step)
    # For lhotse, the cuts name their features by absolute path. If data/ has moved, only the cuts are rewritten.
    inputs = {
        "shards": extraction.version,
        "folder": str(data.folder),
        "derived_speeds": extraction.derived_speeds,
    }
    data.refresh(step, inputs, [data.cuts_path(name)], build)


def build_features(stage: FeatureStage, data: DataDir, processes: int) -> None:
    """Bring every set's features up to date, or with `stage.job` extract one task's share of the shards."""
    sets = data.sets()
    extractions = {name: _plan_set(stage, data, name, name in sets.train) for name in sets.names}
    if stage.check_disk:
        _check_disk(stage, data, list(extractions.values()))
    if stage.job:
        job, jobs = stage.job
        for name, extraction in extractions.items():
            made = extraction.extract(processes)
            _log.info(f"  features/{name}: job {job + 1}/{jobs} made {made} shards")
        return
    settings = flatten(stage.features)
    if data.feature_settings_path.exists() and flatten(data.feature_config()) != settings:
        data.feature_settings_path.unlink()  # so that train.py refuses the folder until all sets match
    for name, extraction in extractions.items():
        _refresh_set(extraction, processes, data, name)
    if not data.feature_settings_path.exists():
        write_json(data.feature_settings_path, settings)
