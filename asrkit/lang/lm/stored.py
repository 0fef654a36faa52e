"""An n-gram model in one file of arrays."""

from __future__ import annotations

import zipfile
from pathlib import Path

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.mapped_arrays import save_compressed
from asrkit.lang.lm.ngram import NgramLm


def save_lm(path: Path, lm: NgramLm) -> None:
    arrays = {
        "vocabulary": np.frombuffer("\n".join(lm.vocabulary).encode(), np.uint8),
        "key_steps": np.diff(lm.key, prepend=0),
        "log_prob": lm.log_prob.astype(np.float32),
        "backoff": lm.backoff.astype(np.float32),
        "first_node": lm.first_node,
    }
    save_compressed(path, arrays)


def load_lm(path: Path) -> NgramLm:
    try:
        with np.load(path, allow_pickle=False) as stored:
            vocabulary = stored["vocabulary"].tobytes().decode().split("\n")
            key = stored["key_steps"].cumsum()
            return NgramLm(
                vocabulary, key, stored["log_prob"], stored["backoff"], stored["first_node"].tolist()
            )
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise AsrkitError(f"{path} is damaged. Export again.") from None
