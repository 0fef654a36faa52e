"""What a model already knows of the sets on which it is tuned and tested."""

from __future__ import annotations

import filecmp
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError, some
from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import Utterance, read_manifest

TRAINED_SPLIT = "split.jsonl.gz"
"""In `exp/`: the split of an imported corpus, as it was when the run began."""


def check_not_trained_on(exp_dir: Path, data: DataDir) -> None:
    """Refuse tuning or test speech that the run in `exp_dir` was trained on, under another division of a corpus."""
    trained = exp_dir / TRAINED_SPLIT
    if not (trained.is_file() and data.split_path.is_file()) or filecmp.cmp(
        trained, data.split_path, shallow=False
    ):
        return
    held_out = defaultdict(list)
    for role, name, sound, start, duration, *_ in read_manifest(data.split_path):
        if role != "train" and sound:
            held_out[sound].append((name, float(start), float(start) + float(duration)))
    leaked = set()
    for role, _, sound, start, duration, *_ in read_manifest(trained):
        if role == "train":
            middle = float(start) + float(duration) / 2
            leaked |= {name for name, first, last in held_out.get(sound, ()) if first < middle < last}
    if leaked:
        raise AsrkitError(
            f"{exp_dir} was trained on {len(leaked):,} tuning or test utterance(s) of {data.folder}: "
            f"{some(sorted(leaked))}. Its error rate there would be too low. Use the data that it was trained with, "
            "or train anew."
        )


def shared_speakers_note(data: DataDir, name: str, utterances: Sequence[Utterance]) -> list[str]:
    """Return a line for the WER of the set `name` if the training sets have some of its speakers, or else none."""
    speakers = {utterance.speaker for utterance in utterances} - {""}
    paths = [data.supervisions_path(each) for each in data.sets().train if speakers]
    shared = speakers & {
        entry.get("speaker") for path in paths if path.is_file() for entry in read_manifest(path)
    }
    if not shared:
        return []
    return [
        f"{name}: training has {len(shared):,} of its {len(speakers):,} speaker(s), so new voices will do worse"
    ]
