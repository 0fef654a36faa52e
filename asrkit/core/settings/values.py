"""From what the user typed to a value of the setting's type."""

from __future__ import annotations

import dataclasses
import math
import types
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.errors import AsrkitError

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_UNSET = ("none", "null", "")


class Given(NamedTuple):
    """A value before conversion."""

    value: Any
    place: str
    """The flag, or the file and line, to blame."""
    folder: Path = Path()
    """Where its paths start from."""
    revision: int = 1
    """Of the YAML file that it stands in. A run begun under an earlier revision does not take it."""
    depth: int = 0
    """0 for a flag, 1 in the file of --conf, 2 in that file's base, and so on."""


def _one_of(text: str, choices: Collection[str]) -> str:
    if text.lower() not in choices:
        raise ValueError("one of " + ", ".join(choices))
    return text.lower()


def _boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError("true or false")
    return text.lower() in _TRUE


def _number(text: str, kind: type) -> Any:
    expected = "a whole number" if kind is int else "a number"
    try:
        number = float(text)
    except ValueError:
        raise ValueError(expected) from None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(expected)
    if kind is int and text.isdecimal():
        return int(text)  # a float would round a long one
    return kind(number)


def _path(text: str, folder: Path) -> Path:
    """Return an absolute path. Backslashes part folders, as on Windows, if only that reading exists."""
    path = (folder / Path(text).expanduser()).absolute()
    from_windows = (folder / Path(text.replace("\\", "/")).expanduser()).absolute()
    if path != from_windows and not path.exists() and from_windows.exists():
        return from_windows
    return path


def _convert(value: Any, hint: Any, folder: Path) -> Any:
    """Return `value` as a `hint`, or raise ValueError with a description of what fits."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        word = str(value).lower()
        if word in _UNSET:
            return None
        if bool in arguments and word in _TRUE + _FALSE:
            return _boolean(word)
        return _convert(value, arguments[0], folder)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            value = str(value or "").replace(",", " ").split()
        return tuple(_convert(item, arguments[0], folder) for item in value)
    text = "" if value is None or isinstance(value, list | dict) else str(value).strip()
    if origin is typing.Literal:
        return _one_of(text, arguments)
    if hint is bool:
        return _boolean(text)
    if hint in (int, float):
        return _number(text, hint)
    if not text:
        raise ValueError("a path" if hint is Path else "some text")
    return _path(text, folder) if hint is Path else text


def _check_bounds(value: Any, low: float, high: float, above: bool) -> None:
    for number in value if isinstance(value, tuple) else [value]:
        if not low <= number <= high or (above and number == low):
            lower = f"above {low:g}" if above else f"at least {low:g}"
            upper = f" and at most {high:g}" if high < math.inf else ""
            raise ValueError(lower + upper)


def as_path(given: Given) -> Path | None:
    """Return the value as an absolute path, or None if it is unset."""
    if isinstance(given.value, list) or str(given.value).strip().lower() in _UNSET:
        return None
    return _path(str(given.value).strip(), given.folder)


def checked(field: dataclasses.Field[Any], hint: Any, given: Given) -> Any:
    """Return the value for `field`, whose type is `hint`."""
    if given.value == field.default == "":  # so that what was stored can be read back
        return ""
    try:
        value = _convert(given.value, hint, given.folder)
        if "registry" in field.metadata:
            value = _one_of(value, field.metadata["registry"])
        if "bounds" in field.metadata and value is not None:
            _check_bounds(value, *field.metadata["bounds"])
    except ValueError as expected:
        raise AsrkitError(f'{given.place}: {field.name} must be {expected}, not "{given.value}".') from None
    return value
