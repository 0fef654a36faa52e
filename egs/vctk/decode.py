#!/usr/bin/env python3
"""Decode the test sets and print their word error rates. See --help."""

from pathlib import Path

from asrkit.recipe import decode_main

if __name__ == "__main__":
    decode_main(Path(__file__).resolve().parent)
