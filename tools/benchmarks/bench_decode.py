#!/usr/bin/env python3
"""Measure decoding: graphs, the search beside its peers, rescoring, exports, long audio and confidences.

The weak model is EXP's and the strong one a Hugging Face model. Scales are chosen on the tuning set, and
rates are on the first test set. Each system runs on one thread, in a process of its own; the peers run
in the environment of tools/k2_env.sh. Outputs, LMs and graphs are kept in --work-dir for the next run.
"""

import argparse
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tools.benchmarks.decoding import graphs, searching, using
from tools.benchmarks.decoding.inputs import Inputs

PARTS = {
    "compile": graphs.beside_k2,
    "growth": graphs.growth,
    "rescoring": graphs.rescoring,
    "weak": searching.weak,
    "strong": searching.strong,
    "open": searching.open_vocabulary,
    "export": using.exports,
    "long": using.long_audio,
    "confidence": using.confidences,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exp_dir", metavar="EXP", type=Path)
    parser.add_argument("--lm-text", type=Path, required=True)
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--strong", default="facebook/wav2vec2-base-960h")
    parser.add_argument(
        "--every",
        type=int,
        default=1,
        help="use every Nth utterance, for the searches, the exports and the strong model",
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER")
    args = parser.parse_args()
    torch.set_num_threads(1)
    inputs = Inputs(
        args.exp_dir.resolve(),
        args.lm_text.resolve(),
        args.work_dir.resolve(),
        args.strong,
        args.every,
        args.without,
    )
    for name in args.only:
        print(f"\n## {name}\n", flush=True)
        PARTS[name](inputs)


if __name__ == "__main__":
    main()
