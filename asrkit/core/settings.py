"""Typed settings: nested frozen dataclasses, filled from one flat namespace of keys.

A key is a field's name, wherever its dataclass is nested, so each part keeps its own settings and the
user still types `--num-epochs`. A `variant` field holds one of several dataclasses, chosen by another
key; only the chosen one's keys exist.
"""

from __future__ import annotations

import dataclasses
import math
import types
import typing
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml

from asrkit.core.errors import AsrkitError, suggestion
from asrkit.core.textfile import read_text

T = TypeVar("T")
_BOOLEANS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


class Given(NamedTuple):
    """A value before conversion, with the place to blame and the folder that its paths start from."""

    value: Any
    place: str
    folder: Path = Path()
    revision: int = 1
    """Of the YAML file that it stands in. A run begun under an earlier revision does not take it."""
    depth: int = 0
    """0 for a flag, 1 in the file of --conf, 2 in that file's base, and so on."""


def bounded(default: Any, low: float, high: float = math.inf, *, above: bool = False) -> Any:
    """Declare a number, or a tuple of numbers, from `low` (exclusive with `above`) to `high`."""
    return dataclasses.field(default=default, metadata={"bounds": (low, high, above)})


def named(default: str, registry: Collection[str]) -> Any:
    """Declare a word that must be in `registry`, to which plugins may add."""
    return dataclasses.field(default=default, metadata={"registry": registry})


def variant(selector: str, choices: Mapping[str, type]) -> Any:
    """Declare a field whose dataclass is the one of `choices` that the earlier field `selector` names."""
    return dataclasses.field(default=None, metadata={"variant": (selector, choices)})


def _convert(value: Any, hint: Any, folder: Path) -> Any:
    """Return `value` as a `hint`, or raise ValueError with a description of what fits."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if value is None or str(value).lower() in ("none", "null", ""):
            return None
        switch = bool in arguments and str(value).lower() in _BOOLEANS
        return _convert(value, bool if switch else arguments[0], folder)
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else str(value or "").replace(",", " ").split()
        return tuple(_convert(item, arguments[0], folder) for item in items)
    text = "" if value is None or isinstance(value, list | dict) else str(value).strip()
    if origin is typing.Literal:
        if text.lower() not in arguments:
            raise ValueError("one of " + ", ".join(arguments))
        return text.lower()
    if hint is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[text.lower()]
    if hint in (int, float):
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or (hint is int and not number.is_integer()):
            raise ValueError("a whole number" if hint is int else "a number")
        return int(text) if hint is int and text.isdecimal() else hint(number)
    if not text:
        raise ValueError("a path" if hint is Path else "some text")
    if hint is not Path:
        return text
    path, from_windows = (
        (folder / Path(each).expanduser()).absolute() for each in (text, text.replace("\\", "/"))
    )
    return from_windows if path != from_windows and not path.exists() and from_windows.exists() else path


def as_path(given: Given) -> Path | None:
    """Return the value as an absolute path, or None if it is unset."""
    return _convert(given.value, Path | None, given.folder)


def _checked(field: dataclasses.Field[Any], hint: Any, given: Given) -> Any:
    if given.value == field.default == "":  # so that what was stored can be read back
        return ""
    try:
        value = _convert(given.value, hint, given.folder)
        if "registry" in field.metadata:
            value = value.lower()
            if value not in field.metadata["registry"]:
                raise ValueError("one of " + ", ".join(field.metadata["registry"]))
        if "bounds" in field.metadata and value is not None:
            low, high, above = field.metadata["bounds"]
            for number in value if isinstance(value, tuple) else [value]:
                if not low <= number <= high or (above and number == low):
                    upper = f" and at most {high:g}" if high < math.inf else ""
                    raise ValueError(f"{'above' if above else 'at least'} {low:g}{upper}")
        return value
    except ValueError as expected:
        raise AsrkitError(f'{given.place}: {field.name} must be {expected}, not "{given.value}".') from None


def _build(cls: type[T], given: Mapping[str, Given], elsewhere: dict[str, str]) -> T:
    hints = typing.get_type_hints(cls)
    values: dict[str, Any] = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if "variant" in field.metadata:
            selector, choices = field.metadata["variant"]
            name = values[selector] = values[selector].lower()
            if name not in choices:
                raise AsrkitError(
                    f'{given[selector].place}: {selector} must be one of {", ".join(choices)}, not "{name}".'
                )
            values[field.name] = _build(choices[name], given, elsewhere)
            for other, choice in choices.items():
                for key in dataclasses.fields(choice):
                    elsewhere.setdefault(key.name, f"{selector} {other}, not to {name}")
        elif dataclasses.is_dataclass(hints[field.name]):
            values[field.name] = _build(hints[field.name], given, elsewhere)
        elif field.name in given:
            values[field.name] = _checked(field, hints[field.name], given[field.name])
        else:
            values[field.name] = field.default
    return cls(**values)


def build_settings(cls: type[T], given: Mapping[str, Given]) -> T:
    """Fill `cls` from `given`; every key must belong to it."""
    elsewhere: dict[str, str] = {}
    settings = _build(cls, given, elsewhere)
    known = flatten(settings)
    for key, count in Counter(field.name for _, field in leaves(settings)).items():
        if count > 1:
            raise AsrkitError(f"two parts have a setting called {key}. Rename the one in your own code.")
    for key, each in given.items():
        place = each.place
        if key in known:
            continue
        if key in elsewhere:
            raise AsrkitError(f"{place}: {key} applies to {elsewhere[key]}. Leave it out.")
        raise AsrkitError(f'{place}: unknown setting "{key}".{suggestion(key, known) or " See --help."}')
    return settings


def variant_keys(cls: type) -> Iterator[tuple[str, Mapping[str, type]]]:
    """Yield the selector and the choices of each `variant` field in `cls` or in its parts."""
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        if "variant" in field.metadata:
            yield field.metadata["variant"]
        elif dataclasses.is_dataclass(hints[field.name]):
            yield from variant_keys(hints[field.name])


def restore_settings(cls: type[T], stored: Mapping[str, Any], place: str) -> T:
    """Fill `cls` from what `flatten` returned. Keys that were not stored keep their defaults."""
    return build_settings(cls, {key: Given(value, place) for key, value in stored.items()})


def leaves(settings: Any) -> Iterator[tuple[Any, dataclasses.Field[Any]]]:
    """Yield every plain field with the dataclass instance that holds it."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value)
        else:
            yield settings, field


def flatten(settings: Any) -> dict[str, Any]:
    """Return every key with its value, in types that YAML, JSON and checkpoints can hold."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, Path) else value

    return {field.name: plain(getattr(owner, field.name)) for owner, field in leaves(settings)}


def read_yaml_settings(path: Path, including: tuple[Path, ...] = ()) -> dict[str, Given]:
    """Read `key: value` lines. Values stay text until their field's type is known, so `no` is a word.

    The key `base` names files, relative to this one, whose settings apply where this one is silent. The key
    `revision` marks this file's own values.
    """

    def plain(node: yaml.Node, nested: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode) and not nested:
            return [plain(item, nested=True) for item in node.value]
        raise AsrkitError(
            f"{path}:{node.start_mark.line + 1}: settings do not nest. Write each one as: key: value"
        )

    text = read_text(path).replace("\t", " ").replace("\N{NO-BREAK SPACE}", " ")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", "this is not YAML")
        raise AsrkitError(
            f"{path}:{mark.line + 1 if mark else 1}: {problem}. Write each setting as: key: value"
        ) from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise AsrkitError(f"{path}:{root.start_mark.line + 1}: write each setting as: key: value")
    given: dict[str, Given] = {}
    for key_node, value_node in root.value:
        key = str(key_node.value).replace("-", "_").lower()
        place = f"{path}:{key_node.start_mark.line + 1}"
        if key in given:
            raise AsrkitError(f"{place}: {key} is also set at {given[key].place}. Keep one of them.")
        given[key] = Given(plain(value_node), place, path.parent)
    revision = given.pop("revision", Given(1, ""))
    if not str(revision.value).isdecimal():
        raise AsrkitError(f'{revision.place}: revision must be a whole number, not "{revision.value}".')
    depth = len(including) + 1
    given = {key: each._replace(revision=int(revision.value), depth=depth) for key, each in given.items()}
    bases = given.pop("base", Given([], ""))
    names = bases.value
    place = bases.place
    inherited: dict[str, Given] = {}
    for name in names if isinstance(names, list) else [names]:
        base = path.parent / str(name)
        if not base.is_file() or base.resolve() in including:
            raise AsrkitError(
                f"{place}: the base {base} does not exist, or is based on this file. Correct it."
            )
        inherited |= read_yaml_settings(base, (*including, path.resolve()))
    return inherited | given
