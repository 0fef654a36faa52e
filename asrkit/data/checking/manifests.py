"""A checked corpus as lhotse's manifests, written a line at a time."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_json_lines
from asrkit.core.fingerprint import fingerprint
from asrkit.data.checking.inventory import Checked, CheckedRecording, Inventory


def recording_entry(recording: CheckedRecording, conversions: Path) -> dict[str, Any]:
    audio, probe = recording.audio, recording.probe
    source = str(conversions / probe.copy) if probe.copy else str(audio)
    channels = list(range(probe.channels))
    return {
        "id": recording.name,
        "sources": [{"type": "file", "channels": channels, "source": source}],
        "sampling_rate": probe.rate,
        "num_samples": probe.samples,
        "duration": probe.samples / probe.rate,
        "channel_ids": channels,
    }


def supervision_entry(utterance: Checked, recording: CheckedRecording) -> dict[str, Any]:
    """`custom` says how to reach audio that lies within a shard, or that moves with the data folder."""
    audio, copy = recording.audio, recording.probe.copy
    custom = {"copy": copy} if copy else {"bytes": [audio.offset, audio.size]} if audio.size else None
    named = {key: getattr(utterance, key) for key in ("start", "duration", "channel", "text", "speaker")}
    return {"id": utterance.id, "recording_id": recording.name, **named} | (
        {"custom": custom} if custom else {}
    )


def _with_recordings(inventory: Inventory, name: str) -> Iterator[tuple[Checked, CheckedRecording]]:
    return ((each, inventory.recording(each.recording)) for each in inventory.utterances("split = ?", name))


def set_version(inventory: Inventory, name: str) -> str:
    """It does not depend on where the data folder is."""
    return fingerprint(
        [supervision_entry(*pair), pair[1].version] for pair in _with_recordings(inventory, name)
    )


def write_set(inventory: Inventory, name: str, recordings_path: Path, supervisions_path: Path) -> None:
    numbers = inventory.database.execute(
        "SELECT DISTINCT recording FROM utterances WHERE split = ? ORDER BY 1", (name,)
    )
    write_json_lines(
        recordings_path, (recording_entry(inventory.recording(n), inventory.conversions) for (n,) in numbers)
    )
    write_json_lines(
        supervisions_path, (supervision_entry(*pair) for pair in _with_recordings(inventory, name))
    )
