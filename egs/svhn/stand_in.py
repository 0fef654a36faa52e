#!/usr/bin/env python3
"""Write scikit-learn's 1,797 handwritten digits in SVHN's format, for trying the recipe without SVHN."""

import argparse
from pathlib import Path

import numpy as np
from mat_files import Digits, write_digits
from sklearn.datasets import load_digits

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path(__file__).resolve().parent / "data")
    folder = parser.parse_args().data_dir
    digits = load_digits()
    found = next(folder.glob("*_32x32.mat"), None)
    if found:
        parser.exit(1, f"error: {found} is already there. Delete it, or give another --data-dir.\n")
    pictures = np.kron(digits.images[:, None] * 255 / 16, np.ones((1, 3, 4, 4))).astype(np.uint8)
    for part, chosen in (("train", slice(1400)), ("test", slice(1400, None))):
        write_digits(folder, part, Digits(pictures[chosen], digits.target[chosen]))
