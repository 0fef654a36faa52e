"""Where the audio of a set's utterances lies, for the report to play."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asrkit.core.file_names import file_name_for
from asrkit.data.audio.shards import read_member, shard_of
from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import read_manifest, with_copy_in
from asrkit.scoring.listening_page import AudioExcerpt
from asrkit.scoring.report import Report

_MOST_COPIES = 50


def _entries(data: DataDir, name: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each supervision with the source of its recording."""
    if not (data.recordings_path(name).is_file() and data.supervisions_path(name).is_file()):
        return
    recordings = {entry["id"]: entry for entry in read_manifest(data.recordings_path(name))}
    for entry in read_manifest(data.supervisions_path(name)):
        recording = with_copy_in(data.conversions, recordings[entry["recording_id"]], entry)
        yield entry, recording["sources"][0]["source"]


def write_clips(data: DataDir, report: Report, folder: Path) -> dict[str, AudioExcerpt]:
    """Return the clip of each utterance of the report's set that has a file.

    A browser cannot play from a shard, so the audio with the most errors is copied from there into `folder`.
    """
    wrong = [key for key, counts in report.counts.items() if counts.errors]
    worst = set(sorted(wrong, key=lambda key: -report.counts[key].errors)[:_MOST_COPIES])
    shutil.rmtree(folder, ignore_errors=True)
    clips = {}
    for entry, source in _entries(data, report.name):
        path = Path(source)
        place = (entry.get("custom") or {}).get("bytes")
        if place and entry["id"] in worst and (shard := shard_of(source)) != source:
            path = folder / file_name_for(entry["recording_id"], path.suffix)
            folder.mkdir(exist_ok=True)
            path.write_bytes(read_member(shard, *place))
        if path.is_file():
            clips[entry["id"]] = AudioExcerpt(path, entry["start"], entry["start"] + entry["duration"])
    return clips
