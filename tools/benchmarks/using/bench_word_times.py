#!/usr/bin/env python3
"""Compare the times of `asrkit align` with those of the TextGrids beside some audio files."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from praatio import textgrid

from asrkit.inference import Transcriber

_NEAR_MS = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("grids", type=Path, nargs="+", help="each with a .flac of its name")
    args = parser.parse_args()
    model = Transcriber(args.model)
    errors = []
    for path in args.grids:
        true = textgrid.openTextgrid(str(path), includeEmptyIntervals=False).getTier("words").entries
        found = model.align(path.with_suffix(".flac"), " ".join(entry.label for entry in true)).words
        errors += [
            (word.start - entry.start, word.end - entry.end) for word, entry in zip(found, true, strict=True)
        ]
    milliseconds = (1000 * np.array(errors)).round()
    late_starts, late_ends = milliseconds.mean(0)
    print(
        f"{len(errors):,} words: mean error {np.abs(milliseconds).mean():.1f} ms, "
        f"{(np.abs(milliseconds) <= _NEAR_MS).mean():.1%} within {_NEAR_MS} ms; "
        f"starts {late_starts:+.0f} ms, ends {late_ends:+.0f} ms"
    )


if __name__ == "__main__":
    main()
