#!/usr/bin/env python3
"""Compare the ways of getting a speed copy's features: their CPU time, and their distance from the true ones.

The true features are those of the resampled audio. Every file has been read once before it is timed.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from asrkit.core.machine import keep_freed_memory
from asrkit.data.audio.cuts import read_cut
from asrkit.data.data_dir import DataDir
from asrkit.data.feature_files import KaldiArchive, LilcomArchive
from asrkit.data.features import FRAME_SHIFT, FeatureConfig, compute_features
from asrkit.data.speed_copies import SPEEDS, SpeedChange, audio_at_speed
from asrkit.data.utterances import Utterance

_BATCH_SECONDS = 600
_ROUNDS = 3


def _from_audio(cut: dict, config: FeatureConfig) -> np.ndarray:
    return compute_features(*read_cut(cut), config)


def _stored(kind: type, folder: Path, matrices: list[np.ndarray]) -> list[Utterance]:
    """Return utterances whose features are `matrices`, in an archive of that `kind`."""
    folder.mkdir()
    archive = kind(folder)
    utterances = []
    for values in matrices:
        storage_type, path, key = archive.add("copy", values)
        utterances.append(Utterance("copy", "", "", len(values), storage_type, f"{folder}/{path}", key))
    archive.close()
    return utterances


def _report(name: str, load: Callable[[int], np.ndarray], true: list[np.ndarray]) -> None:
    errors = np.concatenate([load(index) - values for index, values in enumerate(true)])
    times = []
    for _ in range(_ROUNDS):
        started = time.process_time()
        for index in range(len(true)):
            load(index)
        times.append(time.process_time() - started)
    milliseconds = 1000 * min(times) * _BATCH_SECONDS / (len(errors) * FRAME_SHIFT)
    print(f"| {name} | {milliseconds:.0f} | {np.sqrt(np.mean(errors**2)):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("set")
    parser.add_argument("--utterances", type=int, default=50)
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    data = DataDir(args.data_dir)
    config = data.feature_config()
    originals = [each for each in data.utterances([args.set], with_audio=True) if "_sp" not in each.id]
    originals = originals[:: max(1, len(originals) // args.utterances)][: args.utterances]
    speeds = [SPEEDS[index % 2] for index in range(len(originals))]
    cuts = [audio_at_speed(json.loads(each.audio), speed) for each, speed in zip(originals, speeds)]
    true = [_from_audio(cut, config) for cut in cuts]

    with tempfile.TemporaryDirectory() as folder:
        exact = _stored(KaldiArchive, Path(folder, "exact"), true)
        compressed = _stored(LilcomArchive, Path(folder, "lilcom"), [values.copy() for values in true])
        sources = _stored(
            KaldiArchive, Path(folder, "originals"), [each.load_features() for each in originals]
        )

        def derived(index: int) -> np.ndarray:
            return SpeedChange(speeds[index], config)(sources[index].load_features(), len(true[index]))

        def only_in_time(index: int) -> np.ndarray:
            original = sources[index].load_features()
            frames = np.round(np.arange(len(true[index])) * speeds[index]).astype(int)
            return original[np.minimum(frames, len(original) - 1)]

        def a_frame_late(index: int) -> np.ndarray:
            values = exact[index].load_features()
            return np.concatenate([values[:1], values[:-1]])

        print(f"| A copy's features | CPU ms for {_BATCH_SECONDS} s | RMS error |\n|---|--:|--:|")
        _report("derived from the original's", derived, true)
        _report("stored", lambda index: exact[index].load_features(), true)
        _report("stored with lilcom", lambda index: compressed[index].load_features(), true)
        _report("computed from resampled audio", lambda index: _from_audio(cuts[index], config), true)
        _report("for scale: the original's, stretched in time only", only_in_time, true)
        _report("for scale: the true ones, a frame late", a_frame_late, true)
    deviation = np.concatenate([values - values.mean(0) for values in true]).std()
    print(f"\nThe true features deviate from their utterance's mean by {deviation:.2f}.")


if __name__ == "__main__":
    main()
