"""`exp/starts.yml`: the command, the commit and the plugins of each start of a training run."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.plugins import loaded_plugins
from asrkit.core.textfile import read_text

STARTS = "starts.yml"


@functools.cache
def _git_state(file: Path) -> dict[str, Any]:
    """Return the commit of the repository that tracks `file`, and a digest of its uncommitted changes, or False."""

    def git(*arguments: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(file.parent), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=60).stdout

    try:
        git("ls-files", "--error-unmatch", "--", file.name)  # a venv may lie inside some other repository
        commit = git("rev-parse", "HEAD").decode().strip()
        changes = git("diff", "--no-ext-diff", "--no-color", "HEAD")
    except (OSError, subprocess.SubprocessError):
        return {}
    return {
        "commit": commit,
        "uncommitted_changes": bool(changes) and hashlib.sha256(changes).hexdigest()[:16],
    }


def _describe_asrkit() -> dict[str, Any]:
    description: dict[str, Any] = {"version": None, "commit": None}
    with suppress(metadata.PackageNotFoundError):
        package = metadata.distribution("asrkit")
        origin = json.loads(
            package.read_text("direct_url.json") or "{}"
        )  # pip records a git URL's commit there
        description = {"version": package.version, "commit": origin.get("vcs_info", {}).get("commit_id")}
    return description | _git_state(Path(__file__).resolve())


def _describe_file(path: Path) -> dict[str, Any]:
    digest = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
    return {"path": str(path), "sha256": digest, **_git_state(path)}


def read_starts(exp_dir: Path) -> list[dict[str, Any]]:
    """Return the recorded starts, oldest first."""
    path = exp_dir / STARTS
    if not path.exists():
        return []
    with suppress(yaml.YAMLError):
        starts = yaml.safe_load(read_text(path)) or []
        if isinstance(starts, list) and all(isinstance(start, dict) for start in starts):
            return starts
    raise AsrkitError(f"{path} is not a YAML list of starts. Repair or delete it.")


def _append(exp_dir: Path, text: str) -> None:
    """Add lines to the file, atomically. The file is never parsed here, so a damaged one cannot stop a run."""
    path = exp_dir / STARTS
    earlier = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
    write_lines(path, [*earlier, text.rstrip()])


def record_start(exp_dir: Path, step: int, ranks: int) -> None:
    script = getattr(sys.modules["__main__"], "__file__", None)
    start = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "step": step,
        "command": shlex.join(sys.orig_argv),
        "working_dir": os.getcwd(),
        "ranks": ranks,
        "asrkit": _describe_asrkit(),
        "script": _describe_file(Path(script).resolve()) if script else None,
        "plugins": [_describe_file(path) for path in loaded_plugins()],
    }
    _append(exp_dir, yaml.safe_dump([start], sort_keys=False, allow_unicode=True, width=math.inf))


def record_finish(exp_dir: Path, step: int) -> None:
    """Mark the last start as finished: it reached `num_epochs` or `max_steps`, or a callback stopped it."""
    _append(exp_dir, f"  finished_at_step: {step}")
