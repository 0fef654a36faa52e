"""What `label` has transcribed so far. Each rank appends to a file of its own, a recording a line."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from asrkit.inference.labelling.output import LabelledSegment, Recording

_FOLDER = ".journal"


def version_of(path: Path) -> str:
    """Return what names a file and changes with it."""
    try:
        status = path.stat()
    except OSError:
        return str(path.absolute())
    return f"{path.absolute()} {status.st_size} {status.st_mtime_ns}"


class Journal:
    def __init__(self, output_dir: Path, model_version: str, rank: int) -> None:
        self._folder = output_dir / _FOLDER / model_version
        self._own_path = self._folder / f"{rank}.jsonl"

    def add(self, version: str, result: Recording | str) -> None:
        """`result` is the message of a file that failed."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._own_path.open("a", encoding="ascii") as stream:
            stream.write("\n" + json.dumps([version, result]))  # a line that a kill has torn ends here

    def _entries(self) -> Iterator[tuple[str, Recording | str]]:
        for path in self._folder.glob("*.jsonl"):
            with path.open("rb") as stream:
                for line in stream:
                    try:
                        version, result = json.loads(line)
                    except ValueError:
                        continue
                    if not isinstance(result, str):
                        recording = Recording(*result)
                        result = recording._replace(
                            stretches=[LabelledSegment(*each) for each in recording.stretches]
                        )
                    yield version, result

    def read(self) -> dict[str, Recording | str]:
        """Return all ranks' results by their files' versions. A success outweighs an earlier failure."""
        return dict(sorted(self._entries(), key=lambda entry: isinstance(entry[1], Recording)))
