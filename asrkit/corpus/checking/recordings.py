"""Probing each of a corpus's recordings once, on all cores, and remembering the results for the next run."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from asrkit.core.atomic import atomic_path
from asrkit.core.compute.machine import available_cores
from asrkit.core.scratch import DiskMap
from asrkit.core.textfile import read_lines
from asrkit.corpus.checking.probing import Probe, probe, version
from asrkit.corpus.importers.clips import Audio

_BATCH_SIZE = 512
_READER_VERSION = 3
"""Stored with each probe. Raise it when a file may give another probe, so that all are read again."""


def _load_probes(path: Path) -> DiskMap:
    """Return the stored probes by their recordings' versions, without those of an older reader."""
    known = DiskMap()
    if not path.is_file():
        return known
    for _, line in read_lines(path):
        key, fields, *reader = json.loads(line)
        if reader == [_READER_VERSION]:
            known.add(key, fields)
    return known


def probe_all(
    recordings: Iterable[Audio], conversions: Path, allow_commands: bool, name: str = "probes"
) -> Iterator[tuple[str, Probe]]:
    """Yield each recording's version and probe, and store them under `name`, but for faults, which may pass."""
    path = conversions / f"{name}.jsonl"
    known = _load_probes(path)
    waiting = iter(recordings)

    def recall_or_probe(audio: Audio, stored: list[Any] | None) -> Probe:
        if stored and (allow_commands or not audio.command):
            found = Probe(*stored)
            if found.copy and (conversions / found.copy).is_file():
                # An earlier release stored no digests. Its copy gives them, without running a command again.
                copy = Audio(str(conversions / found.copy))
                found = found._replace(sounds=found.sounds or probe(copy, conversions, False).sounds)
                if found.sounds:
                    return found
            elif found.sounds and not found.copy:
                return found
        return probe(audio, conversions, allow_commands)

    with (
        atomic_path(path) as partial,
        partial.open("w") as stream,
        ThreadPoolExecutor(available_cores()) as pool,
    ):
        while batch := list(itertools.islice(waiting, _BATCH_SIZE)):
            keys = [version(audio) for audio in batch]
            stored = [known.get(key, use=False) for key in keys]
            for key, found in zip(keys, pool.map(recall_or_probe, batch, stored)):
                if found.samples:
                    stream.write(json.dumps([key, found, _READER_VERSION]) + "\n")
                yield key, found
