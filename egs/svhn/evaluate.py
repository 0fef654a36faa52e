#!/usr/bin/env python3
"""Print a trained classifier's accuracy on test_32x32.mat."""

import argparse
from pathlib import Path

import numpy as np
import torch
from classification import network, scores
from mat_files import read_digits

from asrkit.core import AsrkitError
from asrkit.core.checkpoint import load_checkpoint
from asrkit.core.devices import choose_device
from asrkit.core.errors import reported_errors

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=here / "data")
    parser.add_argument("--exp-dir", type=Path, default=here / "exp", help="its best_model.pt is used")
    args = parser.parse_args()
    with reported_errors(), torch.no_grad():
        device = choose_device()
        checkpoint = load_checkpoint(args.exp_dir / "best_model.pt")
        test = read_digits(args.data_dir, "test")
        if "model_type" not in checkpoint:
            raise AsrkitError(f"{args.exp_dir} was not trained by this recipe. Correct --exp-dir.")
        model = network(checkpoint["model_type"]).to(device).eval()
        model.load_state_dict(checkpoint["model"])
        batches = np.array_split(test.pictures, 1 + len(test.labels) // 512)
        found = torch.cat([scores(model, batch, device).argmax(1) for batch in batches]).cpu().numpy()
        right = (found == test.labels).sum()
        print(f"accuracy {100 * right / len(found):.2f} [ {right} / {len(found)} ] test")
