"""Shrink a checkpoint for egs/librispeech/results/: python -m tools.results.keep CHECKPOINT OUT

OUT has the weights in half precision, no optimiser, and no path of the machine that trained it.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from asrkit.core.checkpoint import load_checkpoint, save_checkpoint


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def keep(source: Path, target: Path) -> None:
    checkpoint = load_checkpoint(source)
    checkpoint.pop("sync", None)
    checkpoint["model"] = {
        name: weight.half() if weight.is_floating_point() else weight
        for name, weight in checkpoint["model"].items()
    }
    save_checkpoint(target, _without_folders(checkpoint))


if __name__ == "__main__":
    keep(*map(Path, sys.argv[1:]))
