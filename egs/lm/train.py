#!/usr/bin/env python3
"""Train a neural LM for decode.py --neural-lm. See --help."""

from pathlib import Path

from asrkit.recipe import train_lm_main

if __name__ == "__main__":
    train_lm_main(Path(__file__).resolve().parent)
