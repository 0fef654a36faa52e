"""The one command-line parser: it fills a dataclass of settings from flags, a `--conf` file and a folder's record."""

from __future__ import annotations

import atexit
import dataclasses
import gc
import math
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from asrkit.core.errors import AsrkitError
from asrkit.core.help_text import help_text
from asrkit.core.resuming import StoredSettings, resume
from asrkit.core.settings import (
    FALSE_WORDS,
    TRUE_WORDS,
    Given,
    Setting,
    all_settings,
    as_path,
    check_settings,
    fill_settings,
    read_yaml_settings,
)

T = TypeVar("T")


def _is_switch(settings: Sequence[Setting]) -> bool:
    return any(bool in (each.hint, *typing.get_args(each.hint)) for each in settings)


def _split_words(cls: type, argv: Sequence[str]) -> tuple[list[tuple[str, Given]], list[str]]:
    """Return each flag's key and value in order, and the positional arguments. A bare flag has the value True."""
    known = {setting.field.name: setting for setting in all_settings(cls)}
    takes_arguments = any("positional" in setting.field.metadata for setting in known.values())
    flags = []
    arguments = []
    words = ["--help" if word == "-h" else word for word in argv]
    while words:
        word = words.pop(0)
        if word == "--" and takes_arguments:
            arguments += words
            break
        if not word.startswith("--"):
            arguments.append(word)
            continue
        flag, equals, text = word.partition("=")
        key = flag[2:].replace("-", "_")
        key = key + "_" if key + "_" in known else key
        value: str | bool = text if equals else True
        if not equals and words and not words[0].startswith("--"):
            # In `score --cer REF HYP`, REF is not the switch's value.
            stands_alone = takes_arguments and key in known and _is_switch([known[key]])
            if not stands_alone or words[0].lower() in TRUE_WORDS + FALSE_WORDS:
                value = words.pop(0)
        flags.append((key, Given(value, flag)))
    return flags, arguments


def _collect_flags(
    cls: type, in_order: Sequence[tuple[str, Given]], refuse_repeats: bool
) -> dict[str, Given]:
    """Return the flags by key. Of a flag that is given twice the last value wins, unless it is a `repeated` one."""
    settings = list(all_settings(cls))
    flags: dict[str, Given] = {}
    for key, flag in in_order:
        matches = [setting for setting in settings if setting.field.name == key]
        if flag.value is True and (key == "conf" or (matches and not _is_switch(matches))):
            raise AsrkitError(f"{flag.place} needs a value.")
        if matches and "repeated" in matches[0].field.metadata:
            flag = flag._replace(value=[*(flags[key].value if key in flags else []), flag.value])
        elif key == "plugin" and not matches:
            continue
        elif refuse_repeats and key in flags and flags[key].value != flag.value:
            raise AsrkitError(
                f"{flag.place} takes one value, and was given {flags[key].value} and {flag.value}. Keep one."
            )
        flags[key] = flag
    return flags


def _match_arguments(cls: type, arguments: Sequence[str]) -> dict[str, Given]:
    """Return the positional arguments by key."""
    left = list(arguments)
    given = {}
    for setting in all_settings(cls):
        if "positional" in setting.field.metadata and left:
            count = len(left) if typing.get_origin(setting.hint) is tuple else 1
            given[setting.field.name] = Given(left[:count], setting.field.metadata["positional"])
            del left[:count]
    if left:
        advice = "See --help." if given else "Write each setting as: --name value"
        raise AsrkitError(f'unexpected argument "{left[0]}". {advice}')
    return given


def _check_files(cls: type, given: Mapping[str, Given]) -> None:
    """Refuse a YAML file that sets what only the command line may: above all a plugin, which is code."""
    for setting in all_settings(cls):
        key = setting.field.name
        if key in given and given[key].depth and {"positional", "repeated"} & setting.field.metadata.keys():
            raise AsrkitError(f"{given[key].place}: {key} can only be given on the command line.")


def _as_defaults(values: Mapping[str, Any], place: str) -> dict[str, Given]:
    """Return `values` with the lowest precedence. A value that is already a `Given` keeps its own place."""
    return {
        key: value if isinstance(value, Given) else Given(value, place, depth=math.inf, is_request=False)
        for key, value in values.items()
    }


def parse_settings(
    cls: type[T],
    argv: Sequence[str],
    defaults: Mapping[str, Any] | None = None,
    default_conf: Path | None = None,
    load_plugin: Callable[[Path], None] | None = None,
    *,
    command: str | None = None,
) -> T:
    """Return the dataclass `cls`, filled from its own defaults, `defaults`, the `--conf` file and the flags `argv`.

    Later ones win. If `cls` is a `StoredSettings`, what its folder has stored counts too: see `resuming.py`.
    `load_plugin` is first called with the file of each `--plugin`. `--help` prints the settings and exits.
    `command` is the name of an `asrkit` command, for its usage line. Such a command refuses two values for one flag,
    where a script takes the last, so that a wrapper can append flags.
    """
    in_order, arguments = _split_words(cls, argv)
    for key, flag in in_order:
        if key == "plugin":
            if load_plugin is None:
                raise AsrkitError("this program takes no --plugin. Leave it out.")
            load_plugin(Path(str(flag.value)).expanduser().absolute())
    flags = _match_arguments(cls, arguments) | _collect_flags(cls, in_order, refuse_repeats=bool(command))
    help_flag = flags.pop("help", None)
    conf_flag = flags.pop("conf", None)
    given = _as_defaults(defaults or {}, "the recipe's defaults")
    if help_flag:  # it needs none of the required arguments
        required = [
            each.field.name for each in all_settings(cls) if each.field.default is dataclasses.MISSING
        ]
        flags = {key: Given("?", "") for key in required} | flags

    if issubclass(cls, StoredSettings):
        resumed, origin = resume(cls, given, default_conf, conf_flag, flags)
        given |= resumed | _as_defaults({"origin": origin}, "")
        plan = fill_settings(cls, given).planned(given, may_read_data=not help_flag)
        given = _as_defaults(plan, "the plan") | given
    else:
        conf = (as_path(conf_flag) if conf_flag else None) or default_conf
        given |= (read_yaml_settings(conf) if conf else {}) | flags
    _check_files(cls, given)
    settings = fill_settings(cls, given)
    if help_flag:
        text = help_text(settings, command, load_plugin is not None, show_all=help_flag.value == "all")
        sys.stdout.write(text + "\n")  # in one write, so that `| head` does not break the pipe
        atexit.register(gc.freeze)  # collecting torch's modules at exit takes half as long as importing them
        sys.exit(0)
    check_settings(settings, given)
    return typing.cast(T, settings)
