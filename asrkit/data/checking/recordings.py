"""Probing each of a corpus's recordings once, on all cores, and remembering the results for the next run."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from asrkit.core.atomic import atomic_path
from asrkit.core.machine import available_cores
from asrkit.core.scratch import DiskMap
from asrkit.core.textfile import read_lines
from asrkit.data.checking.probing import Probe, probe, version
from asrkit.data.importers.clips import Audio

_AT_ONCE = 512


def _remembered(path: Path) -> DiskMap:
    known = DiskMap()
    for _, line in read_lines(path) if path.is_file() else ():
        known.add(*json.loads(line))
    return known


def probe_all(
    recordings: Iterable[Audio], conversions: Path, allow_commands: bool
) -> Iterator[tuple[str, Probe]]:
    """Yield each recording's version and probe. Faults are not remembered, since their causes may pass."""
    memory, waiting = conversions / "probes.jsonl", iter(recordings)
    known = _remembered(memory)

    def probed(audio: Audio, stored: list[object] | None) -> Probe:
        found = Probe._make(stored) if stored and (allow_commands or not audio.command) else None
        if found and (not found.copy or (conversions / found.copy).is_file()):
            return found
        return probe(audio, conversions, allow_commands)

    with (
        atomic_path(memory) as partial,
        partial.open("w") as stream,
        ThreadPoolExecutor(available_cores()) as pool,
    ):
        while some := list(itertools.islice(waiting, _AT_ONCE)):
            versions = [version(audio) for audio in some]
            for key, found in zip(
                versions, pool.map(probed, some, [known.get(key, use=False) for key in versions])
            ):
                stream.write(json.dumps([key, found]) + "\n" if found.samples else "")
                yield key, found
