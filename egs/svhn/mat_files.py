"""SVHN's cropped digits: `X`, bytes of [32, 32, 3, N], and `y`, of [N, 1], in which 10 stands for 0."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io

from asrkit.core import AsrkitError


class Digits(NamedTuple):
    pictures: np.ndarray
    """[N, 3, 32, 32]"""
    labels: np.ndarray


def read_digits(folder: Path, part: str) -> Digits:
    path = folder / f"{part}_32x32.mat"
    if not path.is_file():
        raise AsrkitError(f"{path} is missing. Give the folder of SVHN's cropped digits as --data-dir.")
    try:
        contents = scipy.io.loadmat(path, variable_names=["X", "y"])
    except NotImplementedError:
        raise AsrkitError(f"{path} is in MATLAB's version 7.3 format. Save it with -v7.") from None
    except Exception as error:  # scipy raises many kinds for a damaged file
        raise AsrkitError(f"{path} is damaged, or no .mat file ({error}). Download it again.") from None
    pictures = contents.get("X", np.empty(0))
    labels = contents.get("y", np.empty(0)).ravel()
    if pictures.shape != (32, 32, 3, len(labels)) or not len(labels):
        raise AsrkitError(
            f"{path}: X has the shape {pictures.shape}, with {len(labels)} labels in y. It must be (32, 32, 3, labels)."
        )
    wrong = np.flatnonzero(~np.isin(labels, range(11)))
    if len(wrong):
        raise AsrkitError(
            f"{path}: label {wrong[0] + 1} is {labels[wrong[0]]}. Labels are 1 to 9, and 10 for zero."
        )
    return Digits(np.ascontiguousarray(pictures.transpose(3, 2, 0, 1)), labels.astype(np.int64) % 10)


def write_digits(folder: Path, part: str, digits: Digits) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    labels = np.where(digits.labels, digits.labels, 10).astype(np.uint8)
    scipy.io.savemat(
        folder / f"{part}_32x32.mat", {"X": digits.pictures.transpose(2, 3, 1, 0), "y": labels[:, None]}
    )
