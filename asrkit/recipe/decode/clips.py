"""Where the audio of a set's utterances lies, for the report to play."""

from __future__ import annotations

from pathlib import Path

from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import read_manifest
from asrkit.scoring.listening_page import Clip


def clips_of(data: DataDir, name: str) -> dict[str, Clip]:
    """Return the clip of each utterance that has a file. Audio within an archive has none."""
    if not (data.recordings_path(name).is_file() and data.supervisions_path(name).is_file()):
        return {}
    paths = {
        entry["id"]: entry["sources"][0]["source"] for entry in read_manifest(data.recordings_path(name))
    }
    clips = {}
    for entry in read_manifest(data.supervisions_path(name)):
        path = Path(paths.get(entry["recording_id"], ""))
        if path.is_file():
            clips[entry["id"]] = Clip(path, entry["start"], entry["start"] + entry["duration"])
    return clips
