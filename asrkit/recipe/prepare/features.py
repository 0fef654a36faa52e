"""Stage 2 of prepare.sh: the features, and the indexes that let training start quickly."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from asrkit.core.atomic import write_json
from asrkit.core.fingerprint import fingerprint
from asrkit.core.settings import flatten
from asrkit.data.cache import Cache
from asrkit.data.data_dir import FORMAT_VERSION, DataDir
from asrkit.data.extraction import Extraction, Storage
from asrkit.data.features import FeatureConfig
from asrkit.data.speed_copies import SPEED_AFFIX, SPEEDS
from asrkit.data.utterances import read_manifest
from asrkit.lang.directory import Lang
from asrkit.recipe.prepare.disk_space import Need, bytes_in, readable_size, require_space
from asrkit.recipe.prepare.transcript_measures import measure_transcripts

_MOST_NUMPY_HOURS = 300
"""Of training speech. More would not stay in the page cache, and training would wait for the disk."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FeatureStage:
    """The settings of stage 2. `PrepareConfig` says what each means."""

    features: FeatureConfig
    storage: Literal["auto", Storage]
    speed_perturb: bool
    speed_copies: Literal["derived", "stored"] | None
    processes: int
    job: tuple[int, int] | None
    """K, from 0, and N, for one task of a job array."""
    check_disk: bool


def _present_storage(data: DataDir) -> Storage | None:
    """Return how the folder's features are stored, also if their extraction has only begun."""
    folder = data.feature_settings_path.parent
    if any(folder.glob("*/[!.]*/features.lca")):
        return "lilcom"
    if any(folder.glob("*/[!.]*/cuts.jsonl")):
        return "numpy"
    return "none" if data.feature_settings_path.exists() else None


def auto_storage(data: DataDir, training_hours: float) -> Storage:
    """Return what `--feature-storage auto` stands for."""
    return _present_storage(data) or ("lilcom" if training_hours > _MOST_NUMPY_HOURS else "numpy")


def _training_hours(data: DataDir) -> float:
    paths = [data.require(data.supervisions_path(name), 1) for name in data.sets().train]
    return sum(entry["duration"] for path in paths for entry in read_manifest(path)) / 3600


def _extraction(
    stage: FeatureStage, data: DataDir, name: str, speeds: Sequence[float], derived: Sequence[float] = ()
) -> Extraction:
    assert stage.storage != "auto"
    recordings = data.require(data.recordings_path(name), 1)
    supervisions = data.require(data.supervisions_path(name), 1)
    # After a dash, an imported set's version says where data/ was, which changes no feature.
    audio_version = data.version(f"manifests/{name}").partition("-")[0]
    return Extraction(
        manifests=(recordings, supervisions),
        folder=data.features_folder(name),
        conversions=data.conversions,
        version=fingerprint(audio_version, flatten(stage.features), speeds, stage.storage),
        config=stage.features,
        speeds=speeds,
        storage=stage.storage,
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
    with_own_cuts = _extraction(stage, data, name, (1.0, *SPEEDS))
    copies = stage.speed_copies or ("stored" if with_own_cuts.has_stored_copies() else "derived")
    if copies == "stored":
        return with_own_cuts
    return _extraction(stage, data, name, (1.0,), derived=SPEEDS)


def _check_disk(stage: FeatureStage, data: DataDir, extractions: Sequence[Extraction]) -> None:
    """Stop if the features would not fit. Each set first deletes those that it replaces."""
    growth = 0
    most_growth = 0
    for extraction in extractions:
        if not extraction.missing:
            continue
        freed = 0 if stage.job else sum(bytes_in(path) for path in extraction.stale_paths())
        growth += extraction.missing_bytes() - freed
        most_growth = max(most_growth, growth)
    if most_growth:
        _log.info(f"  they will take about {readable_size(most_growth)} more disk")
    need = Need(data.feature_settings_path.parent, most_growth, "features")
    require_space([need], "choose another --data-dir or a smaller --feature-storage")


def _finish_set(extraction: Extraction, processes: int, data: DataDir, name: str) -> str:
    if data.format_version() < FORMAT_VERSION:
        data.write_sets(data.sets(), FORMAT_VERSION)
    extraction.finish(processes, data.cuts_path(name))
    config = extraction.config
    summary = f"{config.size} × {config.feature_type} at speed {', '.join(map(str, extraction.speeds))}"
    if extraction.derived_speeds:
        summary += f"; {' and '.join(map(str, extraction.derived_speeds))} are made as they are read"
    return summary


def _refresh_set(extraction: Extraction, processes: int, data: DataDir, name: str) -> None:
    step = f"features/{name}"
    if extraction.missing or not extraction.folder.is_dir():
        data.mark_stale(step)
    # The cuts name their features by absolute path, for lhotse. After a move they alone are rewritten.
    version = fingerprint(extraction.version, str(data.folder), *extraction.derived_speeds)
    outputs = [data.cuts_path(name)]
    data.refresh(step, version, outputs, functools.partial(_finish_set, extraction, processes, data, name))


def build_features(stage: FeatureStage, data: DataDir) -> None:
    """Bring every set's features up to date, or with `stage.job` make one share of their shards."""
    sets = data.sets()
    if stage.storage == "auto":
        stage = replace(stage, storage=auto_storage(data, _training_hours(data)))
        _log.info(f"  --feature-storage is {stage.storage}")
    extractions = {name: _plan_set(stage, data, name, name in sets.train) for name in sets.names}
    if stage.check_disk:
        _check_disk(stage, data, list(extractions.values()))
    if stage.job:
        job, jobs = stage.job
        for name, extraction in extractions.items():
            made = extraction.extract(stage.processes)
            _log.info(f"  features/{name}: job {job + 1}/{jobs} made {made} shards")
        return
    if data.feature_settings_path.exists() and data.feature_config() != stage.features:
        data.feature_settings_path.unlink()  # until every set has the new ones, nothing may train on them
    for name, extraction in extractions.items():
        _refresh_set(extraction, stage.processes, data, name)
    write_json(data.feature_settings_path, flatten(stage.features))


def build_indexes(token_sets: Sequence[str], data: DataDir) -> None:
    """Write what every rank would otherwise compute from a large corpus's cuts and `lang_*/` when it starts."""
    sets = data.sets()
    if not data.feature_settings_path.exists():
        return
    cache = Cache((data.cache_folder,), must_keep=True)
    for names in (sets.train, sets.tuning):
        if not all(data.cuts_path(name).exists() for name in names) or not data.is_large(names):
            continue
        utterances = data.utterances(names, cache=cache)
        for tokens in token_sets:
            measure_transcripts(utterances, Lang.load(data.lang_folder(tokens)))
