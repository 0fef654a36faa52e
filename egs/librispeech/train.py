#!/usr/bin/env python3
"""Train an acoustic model, by default a 12-layer Conformer with LF-MMI. See --help."""

from pathlib import Path

from asrkit.recipe import train_main

if __name__ == "__main__":
    train_main(Path(__file__).resolve().parent, conf="conf/conformer_mmi.yaml")
