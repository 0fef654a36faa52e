#!/usr/bin/env python3
"""Time the host's work on a GPU's batch: in a loader's worker, and in the training process. Needs no GPU.

Figures are milliseconds of one thread's CPU time, as medians over the same batches. What a GPU would do is
left out: the copy to it, and the features where they are the device's job.
"""

import argparse
import pickle
import statistics
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import torch

from asrkit.core.machine import keep_freed_memory
from asrkit.data.augmentation.conditions import ConditionConfig, NoiseConfig, find_noise, make_augmenter
from asrkit.data.augmentation.spec_augment import AugmentConfig
from asrkit.data.batching import BatchConfig, Batches, FeatureLoader, plan_batches
from asrkit.data.data_dir import DataDir
from asrkit.lang.directory import Lang
from asrkit.losses.sequence import MmiConfig, MmiHead, Numerators


def _time(batches: Batches) -> tuple[float, float, float]:
    """Return the ms to make and hand over a batch, the ms to receive it, and the MB that are handed over."""
    making = []
    receiving = []
    sizes = []
    batches[0]  # warms up
    for position in range(len(batches)):
        started = time.process_time()
        message = ForkingPickler.dumps(batches[position])
        sent = time.process_time()
        batch = pickle.loads(message)
        receiving.append(time.process_time() - sent)
        making.append(sent - started)
        size = batch.features.nbytes
        if batch.pending is not None:
            size += batch.pending.waveforms.nbytes
        sizes.append(size)
    return (
        1000 * statistics.median(making),
        1000 * statistics.median(receiving),
        statistics.median(sizes) / 1e6,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="what prepare.sh made, with phones")
    parser.add_argument("musan_dir", type=Path, help="a folder of noise")
    parser.add_argument("--max-duration", type=float, default=600, help="seconds in a batch")
    parser.add_argument("--batches", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()

    data = DataDir(args.data_dir)
    utterances = data.utterances(data.sets().train, True)
    frames = np.array([utterance.frames for utterance in utterances])
    groups = plan_batches(frames, BatchConfig(args.max_duration), 1, np.random.default_rng(0))[: args.batches]
    noise = [str(path) for path in find_noise(args.musan_dir)]
    lang = Lang.load(data.lang_folder("phone"))
    head = MmiHead(MmiConfig(learn_p=True), len(lang.tokens), None)

    def make_targets(indices: list[int]) -> Numerators:
        words = [lang.encode(utterances[index].text) for index in indices]
        return head.numerators(lang.spellings.graphs(words), torch.device("cuda"))

    print("| Features | Computed by | Worker, ms | Training process, ms | MB |\n|---|---|--:|--:|--:|")
    sources = {"stored": (False, []), "stored, half with noise": (False, noise), "from audio": (True, [])}
    for name, (on_the_fly, noise_paths) in sources.items():
        for on_device in (False, True) if on_the_fly or noise_paths else (False,):
            augmenter = make_augmenter(ConditionConfig(), NoiseConfig(), noise_paths, [])
            loader = FeatureLoader(data.feature_config(), on_the_fly, on_device, augmenter)
            batches = Batches(utterances, loader, groups, 0, 1, AugmentConfig(), (0,), make_targets)
            making, receiving, size = _time(batches)
            computer = "device" if on_device else "worker"
            print(f"| {name} | {computer} | {making:.0f} | {receiving:.1f} | {size:.0f} |", flush=True)


if __name__ == "__main__":
    main()
