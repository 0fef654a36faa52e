#!/usr/bin/env python3
"""Print a trained tagger's accuracy on the test set."""

import argparse
from pathlib import Path

import torch
from taggers import TAGGERS
from treebanks import read_part

from asrkit.core import AsrkitError
from asrkit.core.checkpoint import load_checkpoint
from asrkit.core.errors import reported_errors

_BATCH = 64

if __name__ == "__main__":
    here, parser = Path(__file__).resolve().parent, argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=here / "data")
    parser.add_argument("--exp-dir", type=Path, default=here / "exp", help="its best_model.pt is used")
    args = parser.parse_args()
    with reported_errors(), torch.no_grad():
        checkpoint = load_checkpoint(args.exp_dir / "best_model.pt")
        if "tagger" not in checkpoint:
            raise AsrkitError(f"{args.exp_dir} was not trained by this recipe. Correct --exp-dir.")
        test = sorted(
            read_part(args.data_dir, "test", checkpoint["tag_set"]), key=lambda each: len(each.words)
        )
        model = TAGGERS[checkpoint["model_type"]](checkpoint["tagger"], len(checkpoint["tags"]))
        model.load_state_dict(checkpoint["model"])
        model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        batches = (
            [each.words for each in test[first : first + _BATCH]] for first in range(0, len(test), _BATCH)
        )
        found = [checkpoint["tags"][best] for batch in batches for best in model(batch).argmax(1).tolist()]
        right = sum(one == other for one, other in zip(found, (tag for each in test for tag in each.tags)))
        print(f"accuracy {100 * right / len(found):.2f} [ {right} / {len(found)} ] test")
