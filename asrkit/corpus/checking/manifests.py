"""A checked corpus as lhotse's manifests, written a line at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_json_lines
from asrkit.core.fingerprint import fingerprint
from asrkit.corpus.checking.inventory import Checked, CheckedRecording, Inventory

_RESERVED_FIELDS = ("copy", "bytes")
"""In `custom` they say how to reach the audio. A corpus's own field of such a name gets the prefix own_."""


def recording_entry(recording: CheckedRecording, conversions: Path) -> dict[str, Any]:
    probe = recording.probe
    source = str(conversions / recording.copy) if recording.copy else str(recording.audio)
    channels = list(range(probe.channels))
    return {
        "id": recording.name,
        "sources": [{"type": "file", "channels": channels, "source": source}],
        "sampling_rate": probe.rate,
        "num_samples": probe.samples,
        "duration": probe.samples / probe.rate,
        "channel_ids": channels,
    }


def _custom(utterance: Checked, recording: CheckedRecording) -> dict[str, Any]:
    """Return the corpus's own fields, and the way to audio that moves with the data folder or lies in a shard."""
    custom = {}
    # A lone surrogate, which JSON can spell, could not be written as UTF-8.
    own_fields = json.dumps(json.loads(utterance.custom or "{}"), ensure_ascii=False).encode(errors="replace")
    for name, value in json.loads(own_fields).items():
        custom[f"own_{name}" if name in _RESERVED_FIELDS else name] = value
    if recording.copy:
        custom["copy"] = recording.copy
    if recording.audio.size and not recording.probe.copy:
        custom["bytes"] = recording.audio.place_in_shard
    return custom


def supervision_entry(utterance: Checked, recording: CheckedRecording) -> dict[str, Any]:
    entry = {
        "id": utterance.id,
        "recording_id": recording.name,
        "start": utterance.start,
        "duration": utterance.duration,
        "channel": utterance.channel,
        "text": utterance.text,
        "speaker": utterance.speaker,
    }
    custom = _custom(utterance, recording)
    if custom:
        entry["custom"] = custom
    return entry


def _supervisions(inventory: Inventory, name: str) -> Iterator[tuple[dict[str, Any], CheckedRecording]]:
    for utterance in inventory.utterances("set_name = ?", name):
        recording = inventory.recording(utterance.recording)
        yield supervision_entry(utterance, recording), recording


def set_version(inventory: Inventory, name: str) -> str:
    """Return what changes when a set's audio or supervisions do, wherever the data folder is."""
    return fingerprint([entry, recording.version] for entry, recording in _supervisions(inventory, name))


def write_set(inventory: Inventory, name: str, recordings_path: Path, supervisions_path: Path) -> None:
    query = "SELECT DISTINCT recording FROM utterances WHERE set_name = ? ORDER BY 1"
    recordings = (inventory.recording(number) for (number,) in inventory.database.execute(query, (name,)))
    write_json_lines(recordings_path, (recording_entry(each, inventory.conversions) for each in recordings))
    write_json_lines(supervisions_path, (entry for entry, _ in _supervisions(inventory, name)))
