"""Settings from the command line, on top of a `--conf` file, on top of the defaults."""

from __future__ import annotations

import dataclasses
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import Given, build_settings, read_yaml_settings, variant_keys
from asrkit.core.settings.help_text import help_text

T = TypeVar("T")


def _read_flags(argv: Sequence[str]) -> list[tuple[str, Given]]:
    """Return each flag's key and value, in order. A flag that stands alone has the value True."""
    flags = []
    words = ["--help" if word == "-h" else word for word in argv]
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise AsrkitError(f'unexpected argument "{word}". Write each setting as: --name value')
        flag, equals, text = word.partition("=")
        value: str | bool = True
        if equals:
            value = text
        elif words and not words[0].startswith("--"):
            value = words.pop(0)
        flags.append((flag[2:].replace("-", "_"), Given(value, flag)))
    return flags


def _hints(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the name and the type of every setting that `cls` can have, whichever variants are chosen."""
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        if "variant" in field.metadata:
            _, choices = field.metadata["variant"]
            for choice in choices.values():
                yield from _hints(choice)
        elif dataclasses.is_dataclass(hints[field.name]):
            yield from _hints(hints[field.name])
        else:
            yield field.name, hints[field.name]


def _check_bare_flags(cls: type, flags: Mapping[str, Given]) -> None:
    """Refuse a flag that stands alone, unless it is a switch."""
    for key, flag in flags.items():
        if flag.value is True:
            hints = [hint for name, hint in _hints(cls) if name == key]
            if hints and not any(bool in (hint, *typing.get_args(hint)) for hint in hints):
                raise AsrkitError(f"{flag.place} needs a value.")


def _without_other_variants(cls: type, given: Mapping[str, Given]) -> dict[str, Given]:
    """Return `given`, less the keys of an encoder or a strategy that a flag or a later file has replaced."""
    kept = dict(given)
    for selector, choices in variant_keys(cls):
        chosen = choices.get(str(given[selector].value).lower()) if selector in given else None
        if chosen is None:
            continue
        own = {field.name for field in dataclasses.fields(chosen)}
        every = {field.name for choice in choices.values() for field in dataclasses.fields(choice)}
        for key in (every - own) & set(given):
            if given[key].depth > given[selector].depth:
                del kept[key]
    return kept


def parse_settings(
    cls: type[T],
    argv: Sequence[str],
    defaults: Mapping[str, Any],
    default_conf: Path | None = None,
    load_plugin: Callable[[Path], None] | None = None,
) -> T:
    """Return `cls` filled from its own defaults, `defaults`, the `--conf` file and the flags.

    Later ones win. `--help` prints every setting with its present value, and exits. If there is a
    `load_plugin`, it first gets the file of each `--plugin`, which no `--conf` file can set. If `cls` has a static
    method `completed`, that gets all that was given, and returns it with the defaults that depend on it.
    """
    in_order = _read_flags(argv)
    flags = dict(in_order)
    wants_help = flags.pop("help", None)
    if load_plugin:
        flags.pop("plugin", None)
        for key, flag in in_order:
            if key == "plugin":
                load_plugin(Path(str(flag.value)).expanduser().absolute())
    conf = flags.pop("conf", Given(default_conf, "")).value
    if conf is True:
        raise AsrkitError("--conf needs the name of a YAML file.")
    given = {key: Given(value, "the recipe's defaults") for key, value in defaults.items()}
    if conf:
        given |= read_yaml_settings(Path(conf).expanduser())
    _check_bare_flags(cls, flags)
    completed = getattr(cls, "completed", dict)
    settings = build_settings(cls, completed(_without_other_variants(cls, given | flags)))
    if wants_help:
        print(help_text(settings, takes_plugins=load_plugin is not None))
        sys.exit(0)
    return settings
