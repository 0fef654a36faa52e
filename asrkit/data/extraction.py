"""Storing a set's features, in shards that survive a kill and that separate jobs can share out."""

from __future__ import annotations

import dataclasses
import itertools
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from asrkit.core.atomic import atomic_path, write_json_lines, write_lines
from asrkit.core.compute.processes import map_in_processes
from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.data.features import FRAME_SHIFT, FeatureConfig, compute_features, load_audio
from asrkit.data.utterances import read_manifest, with_copy_in

Storage = Literal["numpy", "lilcom", "none"]
_Planned = tuple[dict[str, Any], dict[str, Any], float]
"""A recording and a supervision, as their manifests have them, and a speed."""
_SHARD_SIZE = 200
_LHOTSE_NAMES = {"fbank": "kaldi-fbank", "mfcc": "kaldi-mfcc", "mel": "log-mel-spectrogram"}


def _planned(manifests: tuple[Path, Path], speeds: Sequence[float]) -> Iterator[_Planned]:
    """Stage 1 writes both manifests in one order, so one recording is held at a time. Any order works."""
    for speed in speeds:
        recordings, recording = read_manifest(manifests[0]), {"id": None}
        for supervision in read_manifest(manifests[1]):
            wanted = supervision["recording_id"]
            for _ in range(2 if recording["id"] != wanted else 0):
                if found := next((each for each in recordings if each["id"] == wanted), None):
                    recording = found
                    break
                recordings = read_manifest(manifests[0])
            if recording["id"] != wanted:
                raise AsrkitError(
                    f"{manifests[0]} has no recording {wanted}. Delete it and run prepare.sh again."
                )
            yield recording, supervision, speed


def cut_of(recording: dict[str, Any], supervision: dict[str, Any], speed: float = 1.0) -> Any:
    from lhotse import MonoCut, Recording, SupervisionSegment

    said = SupervisionSegment.from_dict(dict(supervision))
    cut = MonoCut(
        said.id,
        said.start,
        said.duration,
        said.channel,
        [dataclasses.replace(said, start=0, custom=None)],
        recording=Recording.from_dict(dict(recording)),
        custom=said.custom,
    )
    return cut if speed == 1 else cut.perturb_speed(speed)


def _extract_shard(
    folder: Path, planned: Sequence[_Planned], config: FeatureConfig, storage: Storage
) -> None:
    from lhotse import Features, LilcomChunkyWriter, NumpyFilesWriter

    described = []
    with atomic_path(folder) as partial:
        partial.mkdir()
        writer = (
            NumpyFilesWriter(partial) if storage == "numpy" else LilcomChunkyWriter(partial / "features.lca")
        )
        with writer:
            for index, cut in enumerate(itertools.starmap(cut_of, planned)):
                values = compute_features(load_audio(cut), cut.sampling_rate, config)
                cut.features = Features(
                    _LHOTSE_NAMES.get(config.feature_type, config.feature_type),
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


@dataclasses.dataclass(frozen=True)
class Extraction:
    """One set's features, in `folder`. Shards that already exist under the name `version` are kept."""

    manifests: tuple[Path, Path]
    folder: Path
    conversions: Path
    version: str
    config: FeatureConfig
    speeds: Sequence[float]
    storage: Storage

    def _shards(self) -> list[Path]:
        cuts = (
            0
            if self.storage == "none"
            else len(self.speeds) * sum(1 for _ in read_manifest(self.manifests[1]))
        )
        return [self.folder / f"{self.version}-{number:05}" for number in range(-(-cuts // _SHARD_SIZE))]

    def _planned(self) -> Iterator[_Planned]:
        for recording, supervision, speed in _planned(self.manifests, self.speeds):
            yield with_copy_in(self.conversions, recording, supervision), supervision, speed

    def extract(self, processes: int, job: int = 0, jobs: int = 1) -> int:
        """Make the missing ones of every `jobs`-th shard, and return how many those were."""
        shards, planned = self._shards(), self._planned()
        missing = {path for path in shards[job::jobs] if not path.exists()}
        parts = ((path, list(itertools.islice(planned, _SHARD_SIZE))) for path in (shards if missing else ()))
        calls = ((path, part, self.config, self.storage) for path, part in parts if path in missing)
        done = map_in_processes(_extract_shard, calls, min(processes, len(missing) // 2))
        return sum(1 for _ in progress(done, self.folder.name, len(missing), "shards"))

    def finish(self, processes: int, cuts_path: Path) -> None:
        """Delete other versions, make what is missing, and describe it all in `cuts_path`."""
        shards = self._shards()
        self.folder.mkdir(parents=True, exist_ok=True)
        for stale in set(self.folder.glob("*")) - set(shards):
            shutil.rmtree(stale)
        self.extract(processes)
        write_json_lines(cuts_path, self._described(shards))

    def _described(self, shards: Sequence[Path]) -> Iterator[dict[str, Any]]:
        for planned in self._planned() if self.storage == "none" else ():
            yield cut_of(*planned).to_dict()
        for path in shards:
            for cut in read_manifest(path / "cuts.jsonl"):
                cut["features"]["storage_path"] = str(path / cut["features"]["storage_path"])
                yield cut | {"recording": with_copy_in(self.conversions, cut["recording"], cut)}
