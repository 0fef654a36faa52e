"""The flags that a data folder was prepared with, which hold for later runs until they are given anew."""

from __future__ import annotations

import logging
import os
import shlex
from argparse import ArgumentParser
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_json
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import Given, as_path, leaves, read_yaml_settings
from asrkit.core.textfile import read_json
from asrkit.data.data_dir import LM_SOURCE, DataDir
from asrkit.recipe.prepare.config import PrepareConfig
from asrkit.recipe.prepare.own_corpus import OwnCorpusConfig

_FOR_ONE_RUN = ("stage", "stop_stage", "feature_job", "num_jobs", "check_disk", "data_dir")
_ALTERNATIVES = (("lm_text", "lm_arpa"), ("corpus", "corpora", "corpus_dir"))
"""Giving one of these replaces the others."""
_EARLIER_DEFAULTS = {"lm_keeps_held_out": True, "empty_texts": "drop"}
"""Of the releases that kept no flags. Without them, an upgrade would change a folder's LM and training set."""
_log = logging.getLogger(__name__)


def flag_keys(argv: Sequence[str]) -> list[str]:
    """Return the settings that a command line names, with repeats."""
    return [word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")]


def _alternatives(key: str) -> Sequence[str]:
    return next((keys for keys in _ALTERNATIVES if key in keys), [key])


def _earlier_flags(data: DataDir, conf: Collection[str]) -> dict[str, Any]:
    """Return what can be told of the flags of a folder that kept none."""
    flags = dict(_EARLIER_DEFAULTS)
    newest = max(data.folder.glob(f"lang_*/{LM_SOURCE}"), key=os.path.getmtime, default=None)
    lm = read_json(newest) if newest else {}
    if lm.get("text"):
        flags["lm_text"] = lm["text"]
    elif lm.get("arpa") not in (None, data.sets().lm_arpa) and "base_model" not in lm:
        flags["lm_arpa"] = lm["arpa"]
    return {
        key: value for key, value in flags.items() if not any(each in conf for each in _alternatives(key))
    }


class KeptFlags:
    """A flag is kept until the command line names its setting, or that setting is edited in the `--conf` file.

    Each is stored with its `value` or its `paths`, and with what the `conf` file said of it then.
    """

    def __init__(
        self, argv: Sequence[str], settings: type[PrepareConfig], recipe_dir: Path, default_conf: Path | None
    ) -> None:
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--conf", nargs="?", type=lambda text: Path(text).expanduser().absolute())
        parser.add_argument("--data-dir", "--data_dir", nargs="?")
        given, _ = parser.parse_known_args(argv)
        self._named = set(flag_keys(argv))
        self._conf = given.conf or default_conf
        conf = read_yaml_settings(self._conf) if self._conf else {}
        folder = Given(given.data_dir, "") if given.data_dir else conf.get("data_dir", Given(None, ""))
        self._data = DataDir((as_path(folder) or recipe_dir / "data").resolve())
        self._recipe_dir = Path(os.path.abspath(recipe_dir))
        self._is_earlier = self._data.sets_path.exists() and not self._data.flags_path.exists()

        stored = read_json(self._data.flags_path) if self._data.flags_path.exists() else {}
        self._flags: dict[str, dict[str, Any]] = {
            key: flag for key, flag in stored.items() if self._named.isdisjoint(_alternatives(key))
        }
        if "conf" in self._flags:
            self._conf = Path(self._text(self._flags["conf"]))
            conf = read_yaml_settings(self._conf)
        self._conf_values = {key: each.value for key, each in conf.items()}
        if self._is_earlier:
            for key, value in _earlier_flags(self._data, conf).items():
                is_setting = key != "empty_texts" or issubclass(settings, OwnCorpusConfig)
                if is_setting and self._named.isdisjoint(_alternatives(key)):
                    self._flags[key] = self._entry(key, value)
        self._flags = {key: flag for key, flag in self._flags.items() if flag["conf"] == self._in_conf(key)}

    def _in_conf(self, key: str) -> list[Any]:
        return [self._conf_values.get(each) for each in _alternatives(key)]

    def _portable(self, path: Path) -> str:
        """Return a path within the recipe as a relative one, so that the recipe can be moved."""
        path = Path(os.path.abspath(path))
        return str(path.relative_to(self._recipe_dir) if path.is_relative_to(self._recipe_dir) else path)

    def _entry(self, key: str, value: Any) -> dict[str, Any]:
        items = value if isinstance(value, tuple) else (value,)
        if items and isinstance(items[0], Path):
            return {"paths": [self._portable(item) for item in items], "conf": self._in_conf(key)}
        return {"value": ",".join(map(str, items)), "conf": self._in_conf(key)}

    def _text(self, flag: Mapping[str, Any]) -> str:
        if "value" in flag:
            return flag["value"]
        return ",".join(str(self._recipe_dir / path) for path in flag["paths"])

    @property
    def argv(self) -> list[str]:
        return [f"--{key.replace('_', '-')}={self._text(flag)}" for key, flag in self._flags.items()]

    @contextmanager
    def storing(self, config: PrepareConfig) -> Iterator[None]:
        """Store the flags of `config`'s run. A run that is killed keeps them, and one that is refused does not."""
        path = self._data.flags_path
        values = {field.name: getattr(owner, field.name) for owner, field in leaves(config)}
        values["conf"] = self._conf
        named = {key: self._entry(key, values[key]) for key in self._named if key not in _FOR_ONE_RUN}
        flags = dict(sorted((self._flags | named).items()))
        before = read_json(path) if path.exists() else None
        is_changed = flags != before and not config.feature_job
        if is_changed:
            write_json(path, flags)
        try:
            yield
        except AsrkitError:
            if is_changed and self._is_earlier:
                path.unlink()
            elif is_changed:
                write_json(path, before or {})
            raise

    def show(self) -> None:
        if self._flags:
            _log.info(f"kept from earlier runs, in {self._data.flags_path}: {shlex.join(self.argv)}")
