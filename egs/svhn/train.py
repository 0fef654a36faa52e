#!/usr/bin/env python3
"""Train a classifier of digits. See --help."""

from pathlib import Path

from classification import Classification, Config

from asrkit.training import fit_main

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    training = {
        "optimizer": "adamw",
        "schedule": "cosine",
        "learning_rate": 0.001,
        "warm_step": 30,
        "weight_decay": 0.05,
        "num_epochs": 10,
    }
    fit_main(Config, Classification, {"data_dir": here / "data", "exp_dir": here / "exp", **training})
