"""Filling nested dataclasses from flat keys, and flattening them again."""

from __future__ import annotations

import dataclasses
import typing
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from asrkit.core.errors import AsrkitError, suggestion
from asrkit.core.settings.values import Given, checked

T = TypeVar("T")


def _build(cls: type[T], given: Mapping[str, Given], elsewhere: dict[str, str]) -> T:
    """Return `cls` filled from `given`. `elsewhere` learns which variant each of the variants' keys is for."""
    hints = typing.get_type_hints(cls)
    values: dict[str, Any] = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if "variant" in field.metadata:
            selector, choices = field.metadata["variant"]
            name = values[selector].lower()
            if name not in choices:
                raise AsrkitError(
                    f'{given[selector].place}: {selector} must be one of {", ".join(choices)}, not "{name}".'
                )
            values[selector] = name
            values[field.name] = _build(choices[name], given, elsewhere)
            for other, choice in choices.items():
                for key in dataclasses.fields(choice):
                    elsewhere.setdefault(key.name, f"{selector} {other}, not to {name}")
        elif dataclasses.is_dataclass(hints[field.name]):
            values[field.name] = _build(hints[field.name], given, elsewhere)
        elif field.name in given:
            values[field.name] = checked(field, hints[field.name], given[field.name])
        else:
            values[field.name] = field.default
    return cls(**values)


def build_settings(cls: type[T], given: Mapping[str, Given]) -> T:
    """Return `cls` filled from `given`, every key of which must belong to it."""
    elsewhere: dict[str, str] = {}
    settings = _build(cls, given, elsewhere)
    known = Counter(field.name for _, field in leaves(settings))
    for key, count in known.items():
        if count > 1:
            raise AsrkitError(f"two parts have a setting called {key}. Rename the one in your own code.")
    for key, each in given.items():
        if key in known:
            continue
        if key in elsewhere:
            raise AsrkitError(f"{each.place}: {key} applies to {elsewhere[key]}. Leave it out.")
        advice = suggestion(key, known) or " See --help."
        raise AsrkitError(f'{each.place}: unknown setting "{key}".{advice}')
    return settings


def restore_settings(cls: type[T], stored: Mapping[str, Any], place: str) -> T:
    """Return `cls` filled from what `flatten` returned. Keys that were not stored keep their defaults."""
    return build_settings(cls, {key: Given(value, place) for key, value in stored.items()})


def variant_keys(cls: type) -> Iterator[tuple[str, Mapping[str, type]]]:
    """Yield the selector and the choices of each `variant` field in `cls` or in its parts."""
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        if "variant" in field.metadata:
            yield field.metadata["variant"]
        elif dataclasses.is_dataclass(hints[field.name]):
            yield from variant_keys(hints[field.name])


def leaves(settings: Any) -> Iterator[tuple[Any, dataclasses.Field[Any]]]:
    """Yield every plain field with the dataclass instance that holds it."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value)
        else:
            yield settings, field


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def flatten(settings: Any) -> dict[str, Any]:
    """Return every key with its value, in types that YAML, JSON and checkpoints can hold."""
    return {field.name: _plain(getattr(owner, field.name)) for owner, field in leaves(settings)}
