"""A checked corpus as lhotse's manifests, written a line at a time."""

from __future__ import annotations

import gzip
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from asrkit.core.atomic import atomic_path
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


def _write(path: Path, entries: Iterable[dict[str, Any]]) -> None:
    with (
        atomic_path(path) as partial,
        io.TextIOWrapper(gzip.GzipFile(partial, "wb", 6, mtime=0), "utf-8") as stream,
    ):
        stream.writelines(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)


def write_set(inventory: Inventory, name: str, recordings_path: Path, supervisions_path: Path) -> None:
    numbers = inventory.database.execute(
        "SELECT DISTINCT recording FROM utterances WHERE split = ? ORDER BY 1", (name,)
    )
    _write(
        recordings_path, (recording_entry(inventory.recording(n), inventory.conversions) for (n,) in numbers)
    )
    _write(supervisions_path, (supervision_entry(*pair) for pair in _with_recordings(inventory, name)))
