"""Widening a decoder's beam until its error rate is low enough. Also runs on Python 3.9."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

Decode = Callable[[Sequence[np.ndarray]], Sequence[Sequence[str]]]
_PATIENCE = 30
"""CPU seconds. After a slower step, no wider beam is tried."""


def climb(
    decoder: Callable[[Any], Decode], settings: Sequence[Any], outputs: str, target: float
) -> dict[str, Any]:
    """Return the first setting that reaches `target`, or else the one that came nearest."""
    values = list(np.load(outputs).values())
    references = json.loads(Path(outputs).with_suffix(".json").read_bytes())
    tried = []
    for setting in settings:
        decode = decoder(setting)
        decode(values[:1])
        started = time.process_time()
        hyps = decode(values)
        seconds = time.process_time() - started
        wer = 100 * sum(map(Levenshtein.distance, references, hyps)) / sum(map(len, references))
        tried.append({"setting": setting, "seconds": seconds, "wer": wer})
        if wer <= target or seconds > _PATIENCE:
            break
    return min(tried, key=lambda each: each["wer"])
