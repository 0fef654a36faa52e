#!/usr/bin/env python3
"""Train a part-of-speech tagger, by default that of conf/lstm.yaml. See --help."""

from pathlib import Path

from tagging import Config, Tagging

from asrkit.training import fit_main

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    fit_main(
        Config, Tagging, {"data_dir": here / "data", "exp_dir": here / "exp"}, here / "conf" / "lstm.yaml"
    )
