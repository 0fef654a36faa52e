"""Log-mel filterbanks, extracted in shards that survive a kill."""

from __future__ import annotations

import dataclasses
import functools
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.processes import map_in_processes
from asrkit.core.progress import progress
from asrkit.core.settings import bounded
from asrkit.core.textfile import read_lines

FRAME_SHIFT = 0.01
"""Seconds."""
Storage = Literal["numpy", "lilcom"]
_SHARD_SIZE = 200


@dataclass(frozen=True)
class FeatureConfig:
    sampling_rate: int = bounded(16000, 4000, 96000)
    """Audio at any other rate is resampled to this one, in Hz."""
    num_mel_bins: int = bounded(80, 8, 256)
    """The number of filters."""


@functools.cache
def _extractor(config: FeatureConfig, rate: int) -> Callable[[np.ndarray], np.ndarray]:
    import torch
    from lhotse import Fbank, FbankConfig

    # lhotse's own resampler, always: its `Resample` transform changes method if torchaudio is installed.
    from lhotse.augmentation.resample import Resample

    resample = Resample(rate, config.sampling_rate)
    fbank = Fbank(FbankConfig(sampling_rate=config.sampling_rate, num_mel_bins=config.num_mel_bins))
    shift = round(FRAME_SHIFT * config.sampling_rate)

    def extract(samples: np.ndarray) -> np.ndarray:
        samples = resample(torch.from_numpy(samples)[None])[0].numpy()
        frames = max(1, (len(samples) + shift // 2) // shift)
        padded = np.pad(samples, (0, max(0, 3 * shift - len(samples))))
        return fbank.extract(padded, config.sampling_rate)[:frames]

    return extract


def compute_features(samples: np.ndarray, rate: int, config: FeatureConfig) -> np.ndarray:
    """Return [frames, bins] for one channel of float32 samples at `rate`."""
    return _extractor(config, rate)(samples)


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
                try:
                    samples = cut.load_audio()[0]
                except Exception:  # lhotse passes on whatever its decoders raise
                    raise AsrkitError(
                        f"{cut.recording.sources[0].source}: the audio is missing, truncated or undecodable. "
                        "Replace the file, or remove its transcript, and run prepare.sh again."
                    ) from None
                values = compute_features(samples, cut.sampling_rate, config)
                cut.features = Features(
                    "kaldi-fbank",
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
        for start in range(0, len(cuts), _SHARD_SIZE)
    }
    for stale in set(folder.glob("*")) - set(shards):
        shutil.rmtree(stale)
    missing = [(path, part, config, storage) for path, part in shards.items() if not path.exists()]
    for _ in progress(map_in_processes(_extract_shard, missing, jobs), folder.name, len(missing), "shards"):
        pass
    with atomic_path(cuts_path) as partial, CutSet.open_writer(partial) as writer:
        for path in shards:
            for _, line in read_lines(path / "cuts.jsonl"):
                cut = json.loads(line)
                cut["features"]["storage_path"] = str(path / cut["features"]["storage_path"])
                writer.write(cut)
