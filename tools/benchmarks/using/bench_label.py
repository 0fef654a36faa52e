#!/usr/bin/env python3
"""Compare the WER of what `asrkit label` keeps with that of all it transcribes."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from asrkit.cli import main as asrkit
from asrkit.data.utterances import read_manifest
from asrkit.scoring.error_rates import count_pairs, read_transcripts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="lines of: ID WORDS")
    parser.add_argument("audio", nargs="+", help="short files that are named by their ids")
    parser.add_argument("--keep", default="0.5")
    args = parser.parse_args()
    refs = read_transcripts(args.text)
    with tempfile.TemporaryDirectory() as folder:
        for share in ("1", args.keep):
            asrkit(["label", args.model, *args.audio, "--output-dir", folder, "--keep", share])
            kept = list(read_manifest(Path(folder, "supervisions.jsonl.gz")))
            counts = count_pairs(
                [refs[entry["recording_id"]] for entry in kept], [entry["text"].split() for entry in kept]
            )
            print(f"--keep {share}, {len(kept):,} utterances: {counts.line('WER')}")


if __name__ == "__main__":
    main()
