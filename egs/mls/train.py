#!/usr/bin/env python3
"""Train an acoustic model, by default that of conf/deepspeech2.yaml. See --help."""

from pathlib import Path

from asrkit.recipe import train_main

if __name__ == "__main__":
    train_main(Path(__file__).resolve().parent, conf="conf/deepspeech2.yaml")
