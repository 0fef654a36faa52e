"""Storing a set's features, in shards that survive a kill."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.processes import map_in_processes
from asrkit.core.progress import progress
from asrkit.core.textfile import read_lines
from asrkit.data.features import FRAME_SHIFT, FeatureConfig, compute_features, load_audio

Storage = Literal["numpy", "lilcom", "none"]
_SHARD_SIZE = 200
_LHOTSE_NAMES = {"fbank": "kaldi-fbank", "mfcc": "kaldi-mfcc", "mel": "log-mel-spectrogram"}


def _extract_shard(folder: Path, cuts: Sequence[Any], config: FeatureConfig, storage: Storage) -> None:
    from lhotse import Features, LilcomChunkyWriter, NumpyFilesWriter

    described = []
    with atomic_path(folder) as partial:
        partial.mkdir()
        writer = (
            NumpyFilesWriter(partial) if storage == "numpy" else LilcomChunkyWriter(partial / "features.lca")
        )
        with writer:
            for index, cut in enumerate(cuts):
                values = compute_features(load_audio(cut), cut.sampling_rate, config)
                cut.features = Features(
                    _LHOTSE_NAMES[config.feature_type],
                    *values.shape,
                    FRAME_SHIFT,
                    config.sampling_rate,
                    cut.start,
                    cut.duration,
                    writer.name,
                    str(Path(writer.storage_path).relative_to(partial)),
                    writer.write(f"{index:06}", values),
                    cut.recording_id,
                    cut.channel,
                )
                described.append(json.dumps(cut.to_dict(), ensure_ascii=False))
        write_lines(partial / "cuts.jsonl", described)


def extract_features(
    manifests: tuple[Path, Path],
    cuts_path: Path,
    folder: Path,
    version: str,
    config: FeatureConfig,
    speeds: Sequence[float],
    storage: Storage,
    jobs: int,
) -> None:
    """Store the features of a set's recordings and supervisions in `folder`, and describe them in `cuts_path`.

    Shards that already exist under the name `version` are kept, and all others deleted.
    """
    from lhotse import CutSet, MonoCut, load_manifest

    recordings, supervisions = (load_manifest(path) for path in manifests)
    originals = [
        MonoCut(
            s.id,
            s.start,
            s.duration,
            s.channel,
            [dataclasses.replace(s, start=0)],
            recording=recordings[s.recording_id],
        )
        for s in supervisions
    ]
    cuts = [cut if speed == 1 else cut.perturb_speed(speed) for speed in speeds for cut in originals]
    shards = {
        folder / f"{version}-{start // _SHARD_SIZE:05}": cuts[start : start + _SHARD_SIZE]
        for start in range(0, 0 if storage == "none" else len(cuts), _SHARD_SIZE)
    }
    folder.mkdir(parents=True, exist_ok=True)
    for stale in set(folder.glob("*")) - set(shards):
        shutil.rmtree(stale)
    missing = [(path, part, config, storage) for path, part in shards.items() if not path.exists()]
    for _ in progress(map_in_processes(_extract_shard, missing, jobs), folder.name, len(missing), "shards"):
        pass
    with atomic_path(cuts_path) as partial, CutSet.open_writer(partial) as writer:
        for cut in cuts if storage == "none" else ():
            writer.write(cut)
        for path in shards:
            for _, line in read_lines(path / "cuts.jsonl"):
                cut = json.loads(line)
                cut["features"]["storage_path"] = str(path / cut["features"]["storage_path"])
                writer.write(cut)
