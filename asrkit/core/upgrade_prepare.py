"""Upgrades of what earlier releases cached and prepared."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path

from asrkit.core.atomic import write_json


def upgrade_tuned_scales(folder: Path) -> None:
    """Split a decoding folder's tuned.json, which held all results by fingerprint, into the files of `cached`.

    The search's scales become tuned-FINGERPRINT.json, and the phrase scale tuned-phrases-FINGERPRINT.json.
    If the file is damaged or the folder is read-only, the scales are tuned again.
    """
    with suppress(OSError, ValueError, AttributeError):
        for key, scales in json.loads((folder / "tuned.json").read_bytes()).items():
            if re.fullmatch(r"(phrases )?[0-9a-f]{16}", key):
                write_json(folder / f"tuned-{key.replace(' ', '-')}.json", scales)
        (folder / "tuned.json").unlink()
