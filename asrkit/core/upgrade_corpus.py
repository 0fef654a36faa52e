"""Brings what importing a corpus has stored to today's form."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from asrkit.core.scratch import DiskMap
from asrkit.core.textfile import read_lines


def _read_json_lines(path: Path) -> Iterator[Any]:
    return (json.loads(line) for _, line in read_lines(path) if line.strip())


def read_stored_split(
    path: Path,
    manifests: Iterable[tuple[str, Path, Path]],
    digests: Iterable[tuple[str, Sequence[str]]],
    normalize: Callable[[str], Sequence[str]],
    origin_of: Callable[[str], str],
) -> Iterator[Sequence[Any]]:
    """Yield the rows of manifests/split.jsonl.gz. A folder from before that file gets them from its manifests.

    Args:
        manifests: each set's split, recordings and supervisions.
        digests: each audio file of the corpus, with the digests of its channels.
        normalize: from a transcript to its words.
        origin_of: from the id of a perturbed copy to that of its original.
    """
    if path.exists():
        yield from _read_json_lines(path)
        return
    digests_of_file = DiskMap()
    for file, channels in digests:
        digests_of_file.add(file, channels)
    for split, recordings, supervisions in manifests:
        if not (recordings.exists() and supervisions.exists()):
            continue
        digests_of_recording = DiskMap()
        for entry in _read_json_lines(recordings):
            digests_of_recording.add(entry["id"], digests_of_file.get(entry["sources"][0]["source"]))
        for entry in _read_json_lines(supervisions):
            digest = dict(enumerate(digests_of_recording.get(entry["recording_id"]) or ())).get(
                entry["channel"], ""
            )
            words = " ".join(normalize(entry.get("text") or ""))
            key, origin = entry["id"], origin_of(entry["id"])
            yield split, key, digest, entry["start"], entry["duration"], origin, origin != key, words


def upgrade_probe(fields: list[Any]) -> list[Any]:
    """Return the fields of a probe in imported/probes.jsonl. "misstated length" was a kind of WAV copy."""
    return ["converted" if field == "misstated length" else field for field in fields]


def is_unrecorded_report(report: Path, histograms: Path, record: Path) -> bool:
    """Return whether a corpus's report is from before asrkit recorded its outputs. It ends in its totals."""
    is_whole = report.exists() and histograms.exists()
    return is_whole and not record.exists() and report.read_bytes().endswith(b" notes\n")
