#!/usr/bin/env python3
"""Time the extraction of filterbanks beside lhotse's `compute_and_store_features`, with the same jobs.

Each is a whole program, from the manifests that prepare.sh wrote for one set to stored features and their cuts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_OURS = """
from asrkit.data.extraction import Extraction
from asrkit.data.features import FeatureConfig
Extraction(manifests, out / "set", out, "v", FeatureConfig(), [1.0], STORAGE).finish(jobs, out / "cuts.jsonl.gz")
"""
_LHOTSE = """
import torch
from lhotse import CutSet, Fbank, load_manifest
torch.set_num_threads(1)
cuts = CutSet.from_manifests(*map(load_manifest, manifests))
cuts.compute_and_store_features(Fbank(), out / "set", jobs, progress_bar=False).to_file(out / "cuts.jsonl.gz")
"""
_ARGUMENTS = "import pathlib, sys; *manifests, out = map(pathlib.Path, sys.argv[2:]); jobs = int(sys.argv[1])"
SYSTEMS = {
    "asrkit": _OURS.replace("STORAGE", "'numpy'"),
    "asrkit, with lilcom": _OURS.replace("STORAGE", "'lilcom'"),
    "lhotse": _LHOTSE,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("set")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    manifests = [
        args.data_dir / "manifests" / f"{kind}_{args.set}.jsonl.gz" for kind in ("recordings", "supervisions")
    ]
    print("| System | Seconds | × asrkit's time |\n|---|--:|--:|")
    seconds = {}
    for name, code in SYSTEMS.items():
        with tempfile.TemporaryDirectory() as out:
            started = time.perf_counter()
            command = [sys.executable, "-c", _ARGUMENTS + code, str(args.jobs)]
            subprocess.run([*command, *manifests, out], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
            seconds[name] = time.perf_counter() - started
        print(f"| {name} | {seconds[name]:.1f} | {seconds[name] / seconds['asrkit']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
