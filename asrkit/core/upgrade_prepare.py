"""Upgrades of what earlier releases cached and prepared."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_json, write_lines
from asrkit.core.fingerprint import checksum, json_blocks
from asrkit.core.outputs import RECORD, OutputFolder
from asrkit.core.textfile import read_json
from asrkit.core.upgrade_audio import upgrade_feature_settings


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


def _joined_digest(*values: Any) -> str:
    """Return the fingerprint of releases up to 0.2, which joined the inputs with nothing in between."""

    def blocks() -> Iterator[bytes]:
        for value in values:
            if isinstance(value, Path):
                with value.open("rb") as stream:
                    yield from iter(lambda: stream.read(2**20), b"")
            else:
                yield from json_blocks(value)

    return checksum(blocks())


def _released_stamp(name: str, inputs: Mapping[str, Any]) -> str:
    """Return what releases up to 0.2 wrote to .stamps/`name`. They took the inputs in the same order."""
    values = [value for key, value in inputs.items() if key not in ("add_words", "add_text")]
    added = [inputs["add_words"]] if "add_words" in inputs else []
    added += ["add_text", inputs["add_text"]] if "add_text" in inputs else []
    if name.startswith("features."):
        return _joined_digest(inputs["shards"], inputs["folder"], *inputs["derived_speeds"])
    if name.endswith(".G"):
        return _joined_digest(values[0]) + _joined_digest(*values[1:], *added)
    if name.endswith(".LG_open"):
        return _joined_digest(_joined_digest(*values[:-1]), values[-1])
    return _joined_digest(_joined_digest(*values), *added) if added else _joined_digest(*values)


def upgrade_stamp(stamp: Path, inputs: Mapping[str, Any], version: str) -> None:
    """Write `version` to the stamp of a step of prepare.sh, if a release built that step from the same inputs."""
    stored = stamp.read_text().strip() if stamp.is_file() else version
    if stored != version and stored == _released_stamp(stamp.name, inputs):
        write_lines(stamp, [version])


def upgrade_data_folder(folder: Path) -> None:
    """Delete the indexes of releases up to 0.2, and record the files of release 0.1 as written by asrkit."""
    for index in folder.glob("cache/*.index"):
        if not re.search(r"-[0-9a-f]{16}$", index.stem):
            index.unlink(missing_ok=True)
    if (folder / RECORD).exists() or not ((folder / "corpus.json").exists() or (folder / ".stamps").exists()):
        return
    patterns = ("manifests/*.jsonl.gz", "features/cuts_*.jsonl.gz", "noise.json")
    files = [path for pattern in patterns for path in folder.glob(pattern)]
    files += [path for rules in folder.glob("lang_*/normalization.yaml") for path in rules.parent.iterdir()]
    OutputFolder(folder).record(*filter(Path.is_file, files))


def unstored_choices(folder: Path) -> dict[str, Any]:
    """Return the settings of a data folder that releases up to 0.2 did not store, but read off its files."""
    choices: dict[str, Any] = {}
    features = folder / "features"
    if (features / "settings.json").exists():
        choices["feature_storage"] = "none"
        settings = upgrade_feature_settings(read_json(features / "settings.json"))
        choices |= {key: value for key, value in settings.items() if key == "resampler"}
    # Speed copies follow their originals, so a set's last shard has some if any shard does.
    last_shards = [max(each.glob("[!.]*/cuts.jsonl"), default=None) for each in features.glob("*/")]
    for cuts in filter(None, last_shards):
        choices["feature_storage"] = "lilcom" if cuts.with_name("features.lca").exists() else "numpy"
        if b'"transforms": [{"name": "Speed"' in cuts.read_bytes():
            choices["speed_copies"] = "stored"
    if (folder / "lang_phone" / "words.txt").exists():
        choices["g2p"] = (folder / "lang_phone" / "g2p.npz").exists()
    return choices
