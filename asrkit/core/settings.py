"""Typed settings: nested frozen dataclasses, filled from one flat namespace of keys.

A key is a field's name, wherever its dataclass is nested. So each part of a program keeps its own settings, and the
user still types `--num-epochs`. The string under a field is its `--help` text. `flags.py` reads the command line.

A setting that would have no effect is an error. There are two ways to say when a setting applies:

- A `variant` field holds one of several dataclasses, chosen by another key. Only the chosen one's keys exist.
- Any dataclass may have a table `ONLY_WITH`, from a condition to the keys that need it:

      ONLY_WITH = {
          "--sync compress|asp": ("threshold",),
          "--optimizer not sgd": ("betas", "eps"),
          "--streaming": ("left_context_ms",),    # true, or any value but 0 and none
      }
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import types
import typing
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml

from asrkit.core.errors import AsrkitError, suggestion
from asrkit.core.textfile import read_text
from asrkit.core.upgrade import upgrade_conf

T = TypeVar("T")
TRUE_WORDS = ("true", "yes", "on", "1")
FALSE_WORDS = ("false", "no", "off", "0")
_UNSET_WORDS = ("none", "null", "")
_YAML_ADVICE = "Write each setting as: key: value"
_MAX_YAML_DEPTH = 20
"""Far deeper nesting than a list of words is refused before it exhausts the stack."""


# Declaring settings


def bounded(default: Any, low: float, high: float = math.inf, *, above: bool = False) -> Any:
    """Return a field for a number, or a tuple of numbers, from `low` (exclusive with `above`) to `high`."""
    return dataclasses.field(default=default, metadata={"bounds": (low, high, above)})


def named(default: str | None, registry: Collection[str]) -> Any:
    """Return a field for a name that must be in `registry`, to which plugins may add."""
    return dataclasses.field(default=default, metadata={"registry": registry})


def register(registry: dict[str, T], name: str, entry: T, kind: str) -> None:
    """Add a plugin's entry to the choices of a `named` or a `variant` field. `kind` is such as "an encoder"."""
    if registry.setdefault(name.lower(), entry) is not entry:
        raise AsrkitError(f'there is already {kind} called "{name}". Register yours under another name.')


def variant(selector: str, choices: Mapping[str, type]) -> Any:
    """Return a field whose dataclass is the one of `choices` that the earlier field `selector` names."""
    return dataclasses.field(default=None, metadata={"variant": (selector, choices)})


def positional(metavar: str, *, optional: bool = False) -> Any:
    """Return a field for a positional argument. If its type is a tuple, it takes all that remain."""
    default = None if optional else dataclasses.MISSING
    return dataclasses.field(default=default, kw_only=True, metadata={"positional": metavar})


def repeated(*, required: bool = False) -> Any:
    """Return a field for a tuple whose flag is given once for each item, so that an item may hold commas."""
    default = dataclasses.MISSING if required else ()
    return dataclasses.field(default=default, kw_only=True, metadata={"repeated": True})


def internal(default: Any) -> Any:
    """Return a field that only the program sets: it is no flag, and is not stored."""
    return dataclasses.field(default=default, kw_only=True, compare=False, metadata={"internal": True})


class Setting(NamedTuple):
    """A field that holds a plain value, with what the parser needs to know of it."""

    field: dataclasses.Field[Any]
    hint: Any
    """Its type."""
    variant: tuple[str, str] | None = None
    """If it belongs to a variant: the selector's key and the variant's name."""

    @property
    def choices(self) -> list[str]:
        """The words that it takes, if it takes only some."""
        if "registry" in self.field.metadata:
            return list(self.field.metadata["registry"])
        options = (self.hint, *typing.get_args(self.hint))
        literals = [each for each in options if typing.get_origin(each) is typing.Literal]
        return [word for literal in literals for word in typing.get_args(literal)]


type_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def flag_name(key: str) -> str:
    """Return a key's flag. A trailing underscore only avoids a Python keyword, as in `from_`."""
    return "--" + key.rstrip("_").replace("_", "-")


def all_settings(cls: type, of_variant: tuple[str, str] | None = None) -> Iterator[Setting]:
    """Yield every setting that `cls` can have, under any choice of variants. Variants may share a key."""
    for field in dataclasses.fields(cls):
        hint = type_hints(cls)[field.name]
        if "variant" in field.metadata:
            selector, choices = field.metadata["variant"]
            for name, choice in choices.items():
                yield from all_settings(choice, (selector, name))
        elif dataclasses.is_dataclass(hint) and isinstance(hint, type):
            yield from all_settings(hint, of_variant)
        elif "internal" not in field.metadata:
            yield Setting(field, hint, of_variant)


def leaves(settings: Any) -> Iterator[tuple[Any, dataclasses.Field[Any]]]:
    """Yield the field of each setting, with the dataclass instance that holds it."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value)
        elif "internal" not in field.metadata:
            yield settings, field


def _to_plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_to_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def flatten(settings: Any) -> dict[str, Any]:
    """Return every key with its value, in types that YAML, JSON and checkpoints can hold."""
    return {field.name: _to_plain(getattr(owner, field.name)) for owner, field in leaves(settings)}


def format_value(value: Any) -> str:
    """Return a value of `flatten` as it is written after a flag."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


# From text to typed values


class Given(NamedTuple):
    """A setting's value before conversion, and where it comes from."""

    value: Any
    place: str
    """The flag, or the file and line, for error messages."""
    folder: Path = Path()
    """What its paths are relative to."""
    depth: float = 0
    """Lower wins: 0 for a flag, 1 in the `--conf` file, 2 in that file's base, and so on."""
    is_request: bool = True
    """False for a default or a stored value, which is no error where it does not apply."""


def _parse_choice(text: str, choices: Collection[str]) -> str:
    if text.lower() not in choices:
        raise ValueError("one of " + ", ".join(choices))
    return text.lower()


def _parse_number(text: str, kind: type) -> Any:
    expected = "a whole number" if kind is int else "a number"
    try:
        number = float(text)
    except ValueError:
        raise ValueError(expected) from None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(expected)
    if kind is int and text.isdecimal():
        return int(text)  # a float would round a long number
    return kind(number)


def _parse_path(text: str, folder: Path) -> Path:
    """Return an absolute path. Backslashes separate folders, as on Windows, if only that path exists."""
    path = (folder / os.path.expanduser(text)).absolute()  # Path.expanduser raises on a name such as ~old.txt
    from_windows = (folder / os.path.expanduser(text.replace("\\", "/"))).absolute()
    if path != from_windows and not path.exists() and from_windows.exists():
        return from_windows
    return path


def _parse(value: Any, hint: Any, folder: Path) -> Any:
    """Return `value` as the type `hint`, or raise ValueError with a description of what is expected."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        word = str(value).lower()
        if word in _UNSET_WORDS:
            return None
        if bool in arguments and word in TRUE_WORDS + FALSE_WORDS:
            return word in TRUE_WORDS
        return _parse(value, arguments[0], folder)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            value = str(value or "").replace(",", " ").split()
        return tuple(_parse(item, arguments[0], folder) for item in value)
    text = "" if value is None or isinstance(value, list | dict) else str(value).strip()
    if origin is typing.Literal:
        return _parse_choice(text, arguments)
    if hint is bool:
        if text.lower() not in TRUE_WORDS + FALSE_WORDS:
            raise ValueError("true or false")
        return text.lower() in TRUE_WORDS
    if hint in (int, float):
        return _parse_number(text, hint)
    if not text:
        raise ValueError("a path" if hint is Path else "some text")
    return _parse_path(text, folder) if hint is Path else text


def _check_bounds(value: Any, low: float, high: float, above: bool) -> None:
    for number in value if isinstance(value, tuple) else [value]:
        if not low <= number <= high or (above and number == low):
            lower = f"above {low:g}" if above else f"at least {low:g}"
            upper = f" and at most {high:g}" if high < math.inf else ""
            raise ValueError(lower + upper)


def as_path(given: Given) -> Path | None:
    """Return the value as an absolute path, or None if it is unset."""
    if isinstance(given.value, list) or str(given.value).strip().lower() in _UNSET_WORDS:
        return None
    return _parse_path(str(given.value).strip(), given.folder)


def convert(setting: Setting, given: Given) -> Any:
    """Return the typed and checked value."""
    field = setting.field
    if "positional" in field.metadata:  # taken as typed: a text may be "none", and a path "-"
        is_path = Path in (setting.hint, *typing.get_args(setting.hint))
        words = given.value if isinstance(given.value, list) else [given.value]
        items = tuple(Path(os.path.expanduser(word)) if is_path else word for word in words)
        return items if typing.get_origin(setting.hint) is tuple else items[0]
    if given.value == field.default == "":  # so that a stored empty text can be read back
        return ""
    if field.default == () and str(given.value).strip().lower() in _UNSET_WORDS:
        return ()
    try:
        value = _parse(given.value, setting.hint, given.folder)
        if "registry" in field.metadata and value is not None:
            value = _parse_choice(value, field.metadata["registry"])
        if "bounds" in field.metadata and value is not None:
            _check_bounds(value, *field.metadata["bounds"])
    except ValueError as expected:
        raise AsrkitError(f'{given.place}: {field.name} must be {expected}, not "{given.value}".') from None
    return value


# Filling the dataclasses


def fill_settings(cls: type[T], given: Mapping[str, Given]) -> T:
    """Return `cls` filled from those keys of `given` that it has."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        key = field.name
        hint = type_hints(cls)[key]
        if "variant" in field.metadata:
            selector, choices = field.metadata["variant"]
            name = values[selector] = values[selector].lower()
            if name not in choices:
                raise AsrkitError(
                    f'{given[selector].place}: {selector} must be one of {", ".join(choices)}, not "{name}". '
                    "If a plugin adds it, give --plugin, at every start."
                )
            values[key] = fill_settings(choices[name], given)
        elif dataclasses.is_dataclass(hint) and isinstance(hint, type):
            values[key] = fill_settings(hint, given)
        elif "internal" in field.metadata:
            values[key] = given[key].value if key in given and not given[key].is_request else field.default
        elif key in given:
            values[key] = convert(Setting(field, hint), given[key])
        elif field.default is dataclasses.MISSING:
            raise AsrkitError(f"{field.metadata.get('positional', flag_name(key))} is missing. See --help.")
        else:
            values[key] = field.default
    return cls(**values)


class Condition(NamedTuple):
    """What another setting must be for a setting to apply."""

    key: str
    values: tuple[str, ...]
    """In lower case. Without any, the other setting must be on: not false, 0 or none."""
    is_negated: bool = False

    @classmethod
    def parse(cls, text: str) -> Condition:
        flag, *words = text.split()
        return cls(flag[2:].replace("-", "_"), tuple(words[-1].split("|")) if words else (), "not" in words)

    def holds(self, values: Mapping[str, Any]) -> bool:
        if not self.values:
            return bool(values.get(self.key))
        return (str(values.get(self.key)).lower() in self.values) != self.is_negated

    def example(self, cls: type) -> str:
        """Return a flag that meets the condition."""
        words = list(self.values)
        if self.is_negated:
            setting = next(each for each in all_settings(cls) if each.field.name == self.key)
            words = [word for word in setting.choices if word not in self.values]
        return " ".join([flag_name(self.key), *words[:1]])


def _parts(settings: Any) -> Iterator[Any]:
    yield settings
    for field in dataclasses.fields(settings):
        if dataclasses.is_dataclass(part := getattr(settings, field.name)):
            yield from _parts(part)


def unmet_conditions(settings: Any) -> dict[str, Condition]:
    """Return each key that does not apply under these settings, with the condition that it needs."""
    values = flatten(settings)
    unmet: dict[str, Condition] = {}
    for setting in all_settings(type(settings)):
        if setting.variant and setting.field.name not in values:
            selector, name = setting.variant
            unmet.setdefault(setting.field.name, Condition(selector, (name,)))
    for part in _parts(settings):
        for base in type(part).__mro__:
            for text, keys in vars(base).get("ONLY_WITH", {}).items():
                condition = Condition.parse(text)
                if not condition.holds(values):
                    unmet |= {key: condition for key in keys if key in values and key not in unmet}
    return unmet


def check_settings(settings: Any, given: Mapping[str, Given]) -> None:
    """Refuse a requested key that `settings` lacks, or that would have no effect.

    Two kinds of request pass though they have no effect: one that turns off what is off anyway, and one in a file
    whose condition was overridden, as a file's `den_scale` is by `--loss ctc`.
    """
    for key, count in Counter(field.name for _, field in leaves(settings)).items():
        if count > 1:
            raise AsrkitError(f"two parts have a setting called {key}. Rename the one in your own code.")
    values = flatten(settings)
    unmet = unmet_conditions(settings)
    for key, each in given.items():
        if not each.is_request:
            continue
        if key not in values and key not in unmet:
            raise AsrkitError(
                f'{each.place}: unknown setting "{key}".{suggestion(key, values) or " See --help."}'
            )
        if key not in unmet:
            continue
        other = unmet[key].key
        is_off = str(each.value).lower() in (*FALSE_WORDS, *_UNSET_WORDS) and not values.get(key)
        is_overridden = other in given and given[other].depth < each.depth
        if not (is_off or is_overridden):
            state = (
                f"with {other} {str(values.get(other)).lower()}" if unmet[key].values else f"without {other}"
            )
            advice = f"Add {unmet[key].example(type(settings))}, or leave it out."
            raise AsrkitError(f"{each.place}: {key} does nothing {state}. {advice}")


def build_settings(cls: type[T], given: Mapping[str, Given]) -> T:
    """Return `cls` filled from `given`, after `check_settings`."""
    settings = fill_settings(cls, given)
    check_settings(settings, given)
    return settings


def restore_settings(cls: type[T], stored: Mapping[str, Any], place: str) -> T:
    """Return `cls` filled from what `flatten` returned. Keys that were not stored keep their defaults."""
    settings = fill_settings(cls, {key: Given(value, place) for key, value in stored.items()})
    for key in stored.keys() - flatten(settings).keys():
        raise AsrkitError(
            f'{place}: unknown setting "{key}". A later asrkit may have stored it: upgrade asrkit.'
        )
    return settings


# YAML files


def _compose(path: Path) -> yaml.Node | None:
    """Return the file's nodes. An alias stays a reference, so a small file cannot expand into a huge one."""
    text = read_text(path).replace("\t", " ").replace("\N{NO-BREAK SPACE}", " ")
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_YAML_DEPTH and event.start_mark:
                raise AsrkitError(f"{path}:{event.start_mark.line + 1}: settings do not nest. {_YAML_ADVICE}")
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        problem = getattr(error, "problem", "this is not YAML")
        raise AsrkitError(f"{path}:{line}: {problem}. {_YAML_ADVICE}") from None


def _scalar(node: yaml.Node, path: Path) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise AsrkitError(f"{path}:{node.start_mark.line + 1}: settings do not nest. {_YAML_ADVICE}")
    return None if node.tag.endswith(":null") else node.value


def _read_one_file(path: Path, depth: int) -> dict[str, Given]:
    root = _compose(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise AsrkitError(f"{path}:{root.start_mark.line + 1}: write each setting as: key: value")
    given: dict[str, Given] = {}
    for key_node, node in root.value:
        key = str(_scalar(key_node, path)).replace("-", "_").lower()
        place = f"{path}:{key_node.start_mark.line + 1}"
        if key in given:
            raise AsrkitError(f"{place}: {key} is also set at {given[key].place}. Keep one of them.")
        value: Any
        if key == "origin" and isinstance(node, yaml.MappingNode):  # a folder's record: see resuming.py
            value = {}
        elif isinstance(node, yaml.SequenceNode):
            value = [_scalar(item, path) for item in node.value]
        else:
            value = _scalar(node, path)
        given[key] = Given(value, place, path.parent, depth)
    return _upgrade_file(given, path, depth)


def _upgrade_file(given: Mapping[str, Given], path: Path, depth: int) -> dict[str, Given]:
    """Drop retired keys. A folder's stored settings list every key, so none of those is a request."""
    values, is_stored = upgrade_conf({key: each.value for key, each in given.items()})
    added = Given(None, str(path), path.parent, depth)
    return {
        key: given.get(key, added)._replace(value=value, is_request=not is_stored)
        for key, value in values.items()
    }


def read_yaml_settings(path: Path, including: tuple[Path, ...] = ()) -> dict[str, Given]:
    """Return the `key: value` lines. Values stay text until their type is known, so `no` can be a word.

    The key `base` names files, relative to this one, whose settings apply unless this one has them too.
    `including` holds the files whose `base` has led to this one.
    """
    given = _read_one_file(path, len(including) + 1)
    bases = given.pop("base", Given([], ""))
    names = bases.value if isinstance(bases.value, list) else [bases.value]
    inherited: dict[str, Given] = {}
    for name in dict.fromkeys(names):
        base = path.parent / str(name)
        if not base.is_file() or base.resolve() in including:
            raise AsrkitError(
                f"{bases.place}: the base {base} does not exist, or is based on this file. Correct it."
            )
        inherited |= read_yaml_settings(base, (*including, path.resolve()))
    return inherited | given
