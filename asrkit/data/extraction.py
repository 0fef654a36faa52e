"""Feature extraction for one set. It writes shards, so that a killed run resumes and jobs can share the work."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import logging
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, NamedTuple

from asrkit.core.atomic import atomic_path, write_json_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.machine import map_in_processes
from asrkit.core.progress import progress
from asrkit.data.audio.cuts import make_cut, read_cut
from asrkit.data.feature_files import KaldiArchive, LilcomArchive, least_file_size
from asrkit.data.features import FRAME_SHIFT, FeatureConfig, compute_features
from asrkit.data.utterances import SPEED_COPIES, read_manifest, with_copy_in

Storage = Literal["numpy", "lilcom", "none"]
_SHARD_SIZE = 200
"""Utterances."""
_SHARD_CUTS = "cuts.jsonl"
_SHARD_NAME = re.compile(r"(\.partial\.)?[0-9a-f]{16}-\d{5,}")
_LHOTSE_NAMES = {"fbank": "kaldi-fbank", "mfcc": "kaldi-mfcc", "mel": "log-mel-spectrogram"}
_BYTES_PER_VALUE = {"numpy": 4.0, "lilcom": 1.2, "none": 0.0}
_BYTES_PER_CUT = 3000
"""A cut's lines in the shard, the manifest and the index."""
_log = logging.getLogger(__name__)


def stored_bytes(seconds: float, utterances: int, config: FeatureConfig, storage: Storage) -> int:
    """Return about how much disk the features of that much speech take."""
    numbers = seconds / FRAME_SHIFT * config.size
    return round(numbers * _BYTES_PER_VALUE[storage] + utterances * _BYTES_PER_CUT)


def check_resampler(model: FeatureConfig, stored: FeatureConfig, recordings: Iterable[Path]) -> None:
    """Warn if features were resampled with another filter than the `model`'s. `recordings` are their manifests."""
    if model.resampler == stored.resampler:
        return
    for path in filter(Path.is_file, recordings):
        if any(recording["sampling_rate"] != stored.sampling_rate for recording in read_manifest(path)):
            _log.warning(
                f"the audio of {path} was resampled by {stored.resampler}, but the model was trained with "
                f"{model.resampler}, which can change its WER. Run prepare.sh with --resampler {model.resampler}."
            )
            return


class _PlannedCut(NamedTuple):
    """The arguments of `make_cut` for one utterance."""

    recording: dict[str, Any]
    supervision: dict[str, Any]
    speed: float


def _find(recordings: Iterator[dict[str, Any]], wanted: str) -> dict[str, Any] | None:
    return next((recording for recording in recordings if recording["id"] == wanted), None)


def _pair_with_recordings(recordings_path: Path, supervisions_path: Path) -> Iterator[tuple[dict, dict]]:
    """Yield each supervision's recording, and the supervision.

    Only one recording is held in memory. That is fast if both manifests are in the same order, as prepare.sh writes
    them, and correct in any order.
    """
    recordings = read_manifest(recordings_path)
    recording = None
    for supervision in read_manifest(supervisions_path):
        wanted = supervision["recording_id"]
        if recording is None or recording["id"] != wanted:
            recording = _find(recordings, wanted)
        if recording is None:
            recordings = read_manifest(recordings_path)
            recording = _find(recordings, wanted)
        if recording is None:
            raise AsrkitError(
                f"{recordings_path} has no recording {wanted}. Delete it and run prepare.sh again."
            )
        yield recording, supervision


def _extract_shard(
    folder: Path, utterances: Sequence[_PlannedCut], config: FeatureConfig, storage: Storage
) -> None:
    with atomic_path(folder) as partial:
        partial.mkdir()
        archive = KaldiArchive(partial) if storage == "numpy" else LilcomArchive(partial)
        with closing(archive), (partial / _SHARD_CUTS).open("w", encoding="utf-8") as cuts:
            for planned in utterances:
                cut = make_cut(*planned)
                values = compute_features(*read_cut(cut), config)
                cut["features"] = {
                    "type": _LHOTSE_NAMES.get(config.feature_type, config.feature_type),
                    "num_frames": len(values),
                    "num_features": values.shape[1],
                    "frame_shift": FRAME_SHIFT,
                    "sampling_rate": config.sampling_rate,
                    "start": cut["start"],
                    "duration": cut["duration"],
                    **archive.add(cut["id"], values)._asdict(),
                    "recording_id": cut["recording"]["id"],
                    "channels": cut["channel"],
                }
                print(json.dumps(cut, ensure_ascii=False), file=cuts)


class _Shard(NamedTuple):
    folder: Path
    utterances: int
    seconds: float

    def is_whole(self) -> bool:
        """Return whether all its cuts are there, and the files that they name are long enough."""
        least_sizes: dict[str, int] = {}
        try:
            lines = (self.folder / _SHARD_CUTS).read_bytes().splitlines()
            for line in lines:
                name, size = least_file_size(json.loads(line)["features"])
                least_sizes[name] = size
            long_enough = all(
                (self.folder / name).stat().st_size >= size for name, size in least_sizes.items()
            )
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return False
        return long_enough and len(lines) == self.utterances


@dataclasses.dataclass(frozen=True)
class Extraction:
    """Extracts one set's features into `folder`. Shards are named after `version`, and complete ones are kept."""

    manifests: tuple[Path, Path]
    """The recordings and the supervisions."""
    folder: Path
    conversions: Path
    version: str
    config: FeatureConfig
    speeds: Sequence[float]
    """The speeds whose copies get their own cuts and stored features."""
    storage: Storage
    derived_speeds: Sequence[float] = ()
    """The speeds whose copies are derived when they are read."""
    share: tuple[int, int] = (0, 1)
    """(K, N): as job K of N, make only every N-th shard, from the K-th on."""

    @functools.cached_property
    def _shards(self) -> list[_Shard]:
        if self.storage == "none":
            return []
        originals = [supervision["duration"] for supervision in read_manifest(self.manifests[1])]
        durations = [duration / speed for speed in self.speeds for duration in originals]
        shards = []
        for number in range(math.ceil(len(durations) / _SHARD_SIZE)):
            part = durations[number * _SHARD_SIZE : (number + 1) * _SHARD_SIZE]
            shards.append(_Shard(self.folder / f"{self.version}-{number:05}", len(part), sum(part)))
        return shards

    @functools.cached_property
    def missing(self) -> set[_Shard]:
        """This job's shards that are absent or damaged. It is computed once."""
        job, jobs = self.share
        return {shard for shard in self._shards[job::jobs] if not shard.is_whole()}

    def missing_bytes(self) -> int:
        """Return about how much disk the missing shards will take."""
        seconds = sum(shard.seconds for shard in self.missing)
        utterances = sum(shard.utterances for shard in self.missing)
        return stored_bytes(seconds, utterances, self.config, self.storage)

    def stale_paths(self) -> list[Path]:
        """Return what `finish` deletes: other versions, and what a killed run left half written."""
        shards = {path for path in self.folder.glob("*") if _SHARD_NAME.fullmatch(path.name)}
        return sorted(shards - {shard.folder for shard in self._shards})

    def _planned(self) -> Iterator[_PlannedCut]:
        for speed in self.speeds:
            for recording, supervision in _pair_with_recordings(*self.manifests):
                yield _PlannedCut(with_copy_in(self.conversions, recording, supervision), supervision, speed)

    def _calls(self) -> Iterator[tuple[Any, ...]]:
        """Yield the arguments of `_extract_shard` for each missing shard."""
        planned = self._planned()
        for shard in self._shards:
            utterances = list(itertools.islice(planned, shard.utterances))
            if shard in self.missing:
                yield shard.folder, utterances, self.config, self.storage

    def extract(self, processes: int) -> int:
        """Make the missing shards, and return their number."""
        if not self.missing:
            return 0
        done = map_in_processes(_extract_shard, self._calls(), min(processes, len(self.missing) // 2))
        return sum(1 for _ in progress(done, self.folder.name, len(self.missing), "shards"))

    def finish(self, processes: int, cuts_path: Path) -> None:
        """Delete the shards of other versions, make the missing ones, and write the set's cuts to `cuts_path`."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.missing:
            cuts_path.unlink(missing_ok=True)  # it names features that are not there, or about to go
        for path in self.stale_paths():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        self.extract(processes)
        cuts = self._unstored_cuts() if self.storage == "none" else self._stored_cuts()
        write_json_lines(cuts_path, map(self._add_derived_speeds, cuts))

    def _add_derived_speeds(self, cut: dict[str, Any]) -> dict[str, Any]:
        if self.derived_speeds:
            cut["custom"] = (cut.get("custom") or {}) | {SPEED_COPIES: list(self.derived_speeds)}
        return cut

    def _unstored_cuts(self) -> Iterator[dict[str, Any]]:
        for planned in self._planned():
            yield make_cut(*planned)

    def _stored_cuts(self) -> Iterator[dict[str, Any]]:
        for shard in self._shards:
            for cut in read_manifest(shard.folder / _SHARD_CUTS):
                cut["features"]["storage_path"] = str(shard.folder / cut["features"]["storage_path"])
                cut["recording"] = with_copy_in(self.conversions, cut["recording"], cut)
                yield cut
