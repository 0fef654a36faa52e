"""Settings that a folder stores: a later start takes them over, and changes only what the user names.

`exp/hparams.yml` and `data/settings.yml` hold every setting, and under `origin` where the settings came from.
A later start fills its settings from these, of which later ones win:

1. the stored values, but for those that the YAML file gave;
2. the YAML file as it is now, which is the earlier one unless `--conf` is given;
3. the flags of earlier starts, but for those whose setting has since been edited in the YAML file;
4. the flags.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import (
    Given,
    all_settings,
    as_path,
    convert,
    flag_name,
    flatten,
    format_value,
    internal,
    read_yaml_settings,
)

_EARLIER_FLAG_DEPTH = 0.5
STORED_DEPTH = 100


class Origin(NamedTuple):
    """Where the settings of a start came from."""

    conf: str | None = None
    """The YAML file, if `--conf` named it."""
    conf_values: Mapping[str, Any] | None = None
    """What the YAML file said. None if that is not known."""
    flags: Sequence[str] = ()
    """The keys that were given as flags, at this start or an earlier one."""
    recipe_dir: str | None = None
    """Stored paths within this folder follow the recipe when it is moved."""


@dataclass(frozen=True)
class StoredSettings:
    """The base of the settings of a program that works in a folder, and continues there when it is run again."""

    FOLDER: ClassVar[str]
    """The key that names the folder."""
    OF_ONE_START: ClassVar[frozenset[str]] = frozenset()
    """The keys that a later start does not take over."""
    ALTERNATIVES: ClassVar[Sequence[Sequence[str]]] = ()
    """Groups of keys. Naming one key of a group discards the stored values of the others."""

    origin: Origin = internal(Origin())

    @classmethod
    def read_stored(cls, folder: Path, given: Mapping[str, Given]) -> dict[str, Any]:
        """Return what `to_store` returned for the start that this one continues, or nothing for a first start."""
        raise NotImplementedError

    def planned(self, given: Mapping[str, Given], may_read_data: bool) -> dict[str, Any]:
        """Return the values that the program chooses from the data or from other settings. `given` wins over them.

        `may_read_data` is false for --help, which must be quick.
        """
        return {}

    def describe_flags(self) -> str:
        """Return the flags of this start and of earlier ones that are in effect, as a command line."""
        values = flatten(self)
        flags = [f"--conf={self.origin.conf}"] if self.origin.conf else []
        flags += [
            f"{flag_name(key)}={format_value(values[key])}" for key in self.origin.flags if key in values
        ]
        return shlex.join(flags)

    def to_store(self) -> dict[str, Any]:
        """Return every setting, and `origin`, in plain types."""
        return flatten(self) | {"origin": self.origin._asdict() | {"flags": list(self.origin.flags)}}


def _is_well_formed(stored: Any) -> bool:
    """Return whether each setting is a plain value or a list of plain values, and `origin` is as `Origin` has it."""
    if not isinstance(stored, dict) or not isinstance(origin := stored.get("origin", {}), dict):
        return False
    kinds: dict[str, Any] = {
        "conf": str | None,
        "conf_values": dict | None,
        "flags": list,
        "recipe_dir": str | None,
    }
    if not all(key in kinds and isinstance(value, kinds[key]) for key, value in origin.items()):
        return False
    lists = [
        value if isinstance(value, list) else [value] for key, value in stored.items() if key != "origin"
    ]
    is_flat = not any(isinstance(item, list | dict) for items in lists for item in items)
    return is_flat and all(isinstance(key, str) for key in (*stored, *origin.get("flags", ())))


def read_stored_file(path: Path) -> dict[str, Any]:
    """Return the settings that a folder has stored in `path`, or nothing if there is no such file."""
    if not path.is_file():
        return {}
    try:
        stored = yaml.safe_load(path.read_bytes())  # read_text would change the Unicode form of a path
    except (yaml.YAMLError, RecursionError, ValueError):  # the last for a date such as 2020-13-45
        stored = None
    if not _is_well_formed(stored):
        raise AsrkitError(f"{path} is damaged. Restore it, or delete it and give the earlier flags again.")
    return stored


def _move_paths(value: Any, old_dir: str | None, new_dir: Path) -> Any:
    """Return `value`, with each path in the recipe's old folder replaced by that file in the new folder."""
    if isinstance(value, list):
        return [_move_paths(item, old_dir, new_dir) for item in value]
    if old_dir and isinstance(value, str) and value.startswith(old_dir + "/"):
        moved = new_dir / value.removeprefix(old_dir + "/")
        return str(moved) if moved.exists() or not Path(old_dir).exists() else value
    return value


def _same_as_stored(cls: type, key: str, given: Given, stored: Mapping[str, Any]) -> bool:
    setting = next((each for each in all_settings(cls) if each.field.name == key), None)
    if setting is None or key not in stored:
        return False
    try:
        return convert(setting, given) == convert(setting, given._replace(value=stored[key]))
    except AsrkitError:
        return False


def _with_alternatives(cls: type[StoredSettings], keys: Iterable[str]) -> set[str]:
    keys = set(keys)
    return keys.union(*(group for group in cls.ALTERNATIVES if keys.intersection(group)))


def _keys_of_replaced_variants(cls: type, given: Mapping[str, Given], stored: Mapping[str, Any]) -> set[str]:
    """Return the keys of a stored variant, such as the encoder, in whose place `given` chooses another."""
    keys = set()
    for setting in all_settings(cls):
        if setting.variant and setting.variant[0] in given:
            selector, name = setting.variant
            if stored.get(selector) == name != str(given[selector].value).lower():
                keys.add(setting.field.name)
    return keys


def _read_earlier_conf(path: Path) -> dict[str, Given] | None:
    """Return an earlier start's `--conf`, or None if the file is gone or is itself a folder's stored settings."""
    if not path.is_file():
        return None
    conf = read_yaml_settings(path)
    requests = {key: each for key, each in conf.items() if each.is_request}
    return None if conf and not requests else requests


def resume(
    cls: type[StoredSettings],
    defaults: Mapping[str, Given],
    default_conf: Path | None,
    conf_flag: Given | None,
    flags: Mapping[str, Given],
) -> tuple[dict[str, Given], Origin]:
    """Return the settings, merged in the order of this module's docstring, and their origin."""
    named_conf = as_path(conf_flag) if conf_flag else None
    conf_path = named_conf or default_conf
    conf = read_yaml_settings(conf_path) if conf_path else {}

    # Find the folder, and read what it has stored.
    field = next(each.field for each in all_settings(cls) if each.field.name == cls.FOLDER)
    default_folder = defaults.get(cls.FOLDER, Given(field.default, "", is_request=False))
    recipe_dir = (as_path(default_folder) or Path.cwd()).parent
    named = {cls.FOLDER: default_folder, **defaults, **conf, **flags}
    folder = as_path(named[cls.FOLDER])
    stored = cls.read_stored(folder, named) if folder else {}
    earlier = Origin(**stored.pop("origin", {}))
    stored = {key: _move_paths(value, earlier.recipe_dir, recipe_dir) for key, value in stored.items()}

    # Find the keys that have been edited in the YAML file.
    conf_before = earlier.conf_values
    if earlier.conf and conf_flag is None:
        named_conf = recipe_dir / _move_paths(earlier.conf, earlier.recipe_dir, recipe_dir)
        earlier_conf = _read_earlier_conf(named_conf)
        conf = earlier_conf or {}
        if earlier_conf is None:
            conf_before = None
    conf_now = {key: each.value for key, each in conf.items()}
    if conf_before is None:
        conf_before = conf_now
    edited = {key for key in {*conf_before, *conf_now} if conf_before.get(key) != conf_now.get(key)}

    def from_folder(keys: Iterable[str], depth: float) -> dict[str, Given]:
        place = f"the settings stored in {folder}"
        return {key: Given(stored[key], place, recipe_dir, depth, is_request=False) for key in keys}

    keepable = stored.keys() - cls.OF_ONE_START
    earlier_flags = (keepable & set(earlier.flags)) - _with_alternatives(cls, {*edited, *flags})
    given = conf | from_folder(sorted(earlier_flags), _EARLIER_FLAG_DEPTH) | dict(flags)
    for key, each in given.items():
        if _same_as_stored(cls, key, each, stored):  # so the command that began a run can always continue it
            given[key] = each._replace(is_request=False)
    replaced = _with_alternatives(cls, {*given, *earlier.flags, *conf_before})
    replaced |= _keys_of_replaced_variants(cls, given, stored)
    given = from_folder(sorted(keepable - replaced), STORED_DEPTH) | given | {cls.FOLDER: named[cls.FOLDER]}

    all_flags = sorted({*earlier_flags, *flags} - cls.OF_ONE_START)
    return given, Origin(str(named_conf) if named_conf else None, conf_now, all_flags, str(recipe_dir))


def _write_stored_file(path: Path, stored: Mapping[str, Any]) -> None:
    if not path.is_file() or stored != read_stored_file(path):
        write_lines(path, [yaml.safe_dump(stored, sort_keys=False, allow_unicode=True).rstrip()])


def write_stored(settings: StoredSettings, path: Path) -> None:
    """Write the settings that a later start takes over. An up-to-date file is left untouched."""
    stored = {key: value for key, value in settings.to_store().items() if key not in settings.OF_ONE_START}
    _write_stored_file(path, stored)


@contextmanager
def storing(settings: StoredSettings, path: Path, before: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Store `settings` before the work, so that a killed start keeps them.

    If the work refuses them, store `before` in their place: by default, what the folder had stored.
    """
    if before is None:
        before = settings.read_stored(path.parent, {})
    write_stored(settings, path)
    try:
        yield
    except AsrkitError:
        _write_stored_file(path, before)
        raise
