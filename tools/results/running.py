"""Running the commands of a table, each once, and keeping what they printed."""

from __future__ import annotations

import hashlib
import logging
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core import AsrkitError
from asrkit.core.atomic import write_json
from asrkit.core.textfile import read_json
from tools.results.inputs import Inputs

ROOT = Path(__file__).resolve().parents[2]
_log = logging.getLogger("asrkit.results")


class Output(NamedTuple):
    text: str
    """Standard output and standard error."""
    cpu_seconds: float


def _children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


class Runner:
    """Runs a command as the page shows it: egs/ is the checkout's, inputs/ is `inputs`, and the rest is in `folder`."""

    def __init__(self, folder: Path, inputs: Inputs) -> None:
        self.folder = folder
        self.inputs = inputs

    def _arguments(self, command: str) -> list[str]:
        places = {"egs": ROOT / "egs", "inputs": self.inputs.folder}
        words = [(word, *word.partition("/")) for word in shlex.split(command)]
        arguments = [str(places[top] / rest) if top in places else word for word, top, _, rest in words]
        if self.inputs.mirror and arguments[0].endswith("prepare.sh"):
            arguments += ["--mirror", self.inputs.mirror]
        return arguments

    def __call__(self, command: str) -> Output:
        """Return the output of `command`. It runs on one thread, unless it has already finished in this folder."""
        log = self.folder / "logs" / f"{hashlib.sha256(command.encode()).hexdigest()[:12]}.txt"
        record = log.with_suffix(".json")
        state: dict[str, Any] = {"command": command, "cpu_seconds": 0, "done": False}
        if record.exists():
            state = read_json(record)
        if not state["done"]:
            _log.info(command)
            log.parent.mkdir(parents=True, exist_ok=True)
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            start = _children_cpu_seconds()
            with log.open("wb") as stream:
                process = subprocess.Popen(
                    self._arguments(command), cwd=self.folder, env=environment, stdout=stream, stderr=stream
                )
                try:
                    state["done"] = process.wait() == 0
                finally:  # after Ctrl-C a training saves a checkpoint, so its time so far counts
                    process.wait()
                    state["cpu_seconds"] += _children_cpu_seconds() - start
                    write_json(record, state)
            if not state["done"]:
                raise AsrkitError(f"{command} has failed, and {log} says why. The same command continues.")
        return Output(log.read_text(encoding="utf-8"), state["cpu_seconds"])
