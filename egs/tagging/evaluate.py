#!/usr/bin/env python3
"""Print a trained tagger's accuracy on the test set."""

import argparse
from pathlib import Path

import torch
from taggers import TAGGERS
from treebanks import read_part

from asrkit.core import AsrkitError
from asrkit.core.checkpoint import load_checkpoint
from asrkit.core.devices import choose_device
from asrkit.core.errors import reported_errors

_BATCH = 64


@torch.no_grad()
def evaluate(data_dir: Path, exp_dir: Path) -> None:
    checkpoint = load_checkpoint(exp_dir / "best_model.pt")
    if "tagger" not in checkpoint:
        raise AsrkitError(f"{exp_dir} was not trained by this recipe. Correct --exp-dir.")
    model = TAGGERS[checkpoint["model_type"]](checkpoint["tagger"], len(checkpoint["tags"]))
    model.load_state_dict(checkpoint["model"])
    model.to(choose_device()).eval()

    test = read_part(data_dir, "test", checkpoint["tag_set"])
    test.sort(key=lambda sentence: len(sentence.words))
    predicted = []
    for first in range(0, len(test), _BATCH):
        scores = model([sentence.words for sentence in test[first : first + _BATCH]])
        predicted += [checkpoint["tags"][best] for best in scores.argmax(1).tolist()]
    expected = [tag for sentence in test for tag in sentence.tags]
    right = sum(tag == expected_tag for tag, expected_tag in zip(predicted, expected))
    print(f"accuracy {100 * right / len(expected):.2f} [ {right} / {len(expected)} ] test")


if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=here / "data")
    parser.add_argument("--exp-dir", type=Path, default=here / "exp", help="its best_model.pt is used")
    args = parser.parse_args()
    with reported_errors():
        evaluate(args.data_dir, args.exp_dir)
