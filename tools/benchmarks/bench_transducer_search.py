#!/usr/bin/env python3
"""Time a trained transducer's search beside an LF-MMI model's, each with its tuned scales and the default beam.

Both runs must be on the same data/. The networks' outputs are computed first, and are not timed.
"""

import argparse
import time
from pathlib import Path

import torch

from asrkit.inference import Model
from asrkit.scoring.error_rates import count_pairs


def measure(exp_dir: Path, every: int) -> tuple[float, float]:
    """Return the WER on the first test set, and the search's CPU seconds."""
    model = Model.load(exp_dir)
    pipeline = model.tune(model.build_pipeline())
    sets = model.prepared_sets
    outputs = sets.compute_outputs(sets.utterances(sets.data.sets().test[:1]), pipeline)[::every]
    pipeline.decode_all(outputs[:2])  # loads the kernels
    started = time.process_time()
    results = pipeline.decode_all(outputs)
    seconds = time.process_time() - started
    return count_pairs([each.ref or [] for each in outputs], [each.words for each in results]).rate, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mmi", metavar="MMI_EXP", type=Path)
    parser.add_argument("transducer", metavar="TRANSDUCER_EXP", type=Path)
    parser.add_argument("--every", type=int, default=5, help="use every Nth utterance")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = {"LF-MMI": measure(args.mmi, args.every), "transducer": measure(args.transducer, args.every)}
    print("| Head | WER | CPU seconds | × LF-MMI's |\n|---|--:|--:|--:|")
    for name, (wer, seconds) in rows.items():
        print(f"| {name} | {wer:.2f} | {seconds:.2f} | {seconds / rows['LF-MMI'][1]:.2f} |")


if __name__ == "__main__":
    main()
