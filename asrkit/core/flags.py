"""Settings from the command line, on top of a `--conf` file, on top of the defaults."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import sys
import textwrap
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import Given, build_settings, flatten, leaves, read_yaml_settings, variant_keys

T = TypeVar("T")


def _read_flags(argv: Sequence[str]) -> dict[str, Given]:
    given: dict[str, Given] = {}
    words = ["--help" if word == "-h" else word for word in argv]
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise AsrkitError(f'unexpected argument "{word}". Write each setting as: --name value')
        flag, equals, value = word.partition("=")
        key = flag[2:].replace("-", "_")
        if equals:
            given[key] = Given(value, flag)
        elif words and not words[0].startswith("--"):
            given[key] = Given(words.pop(0), flag)
        else:
            given[key] = Given(True, flag)
    return given


def _field_docs(cls: type) -> dict[str, str]:
    """Return the string that stands under each field in the source of `cls` and its bases."""
    docs = {}
    for base in reversed(cls.__mro__[:-1]):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body  # type: ignore[attr-defined]
        for field, below in zip(body, body[1:]):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                docs[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return docs


def _help(settings: Any, plugins: bool) -> str:
    lines = [
        inspect.getdoc(settings) or "",
        "",
        "--conf FILE",
        "      YAML file with any of the settings below.",
    ]
    lines += ["--plugin FILE", "      Python file that registers an encoder of your own."] if plugins else []
    values = flatten(settings)
    for owner, field in leaves(settings):
        value = values[field.name]
        shown = ",".join(map(str, value)) if isinstance(value, list) else value
        choices = [name for name in typing.get_args(_hint(owner, field.name)) if isinstance(name, str)]
        lines.append(f"--{field.name.replace('_', '-')} {'|'.join(choices)}".rstrip() + f"  [{shown}]")
        lines += textwrap.wrap(
            _field_docs(type(owner)).get(field.name, ""),
            100,
            initial_indent=" " * 6,
            subsequent_indent=" " * 6,
        )
    return "\n".join(lines)


def _hint(owner: Any, name: str) -> Any:
    return typing.get_type_hints(type(owner))[name]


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
    `load_plugin`, it first gets the file of `--plugin`, which no `--conf` file can set. If `cls` has a static
    method `completed`, that gets all that was given, and returns it with the defaults that depend on it.
    """
    flags = _read_flags(argv)
    wants_help = flags.pop("help", None)
    if load_plugin and "plugin" in flags:
        load_plugin(Path(str(flags.pop("plugin").value)).expanduser().absolute())
    conf = flags.pop("conf", Given(default_conf, "")).value
    if conf is True:
        raise AsrkitError("--conf needs the name of a YAML file.")
    given = {key: Given(value, "the recipe's defaults") for key, value in defaults.items()}
    given |= read_yaml_settings(Path(conf).expanduser()) if conf else {}

    def build(flags: Mapping[str, Given]) -> T:
        completed = getattr(cls, "completed", dict)
        return build_settings(cls, completed(_without_other_variants(cls, given | dict(flags))))

    bare = {key: flag for key, flag in flags.items() if flag.value is True}
    valued = {key: flag for key, flag in flags.items() if key not in bare}
    for owner, field in leaves(build(valued)) if bare else ():
        hint = _hint(owner, field.name)
        if field.name in bare and bool not in (hint, *typing.get_args(hint)):
            raise AsrkitError(f"{flags[field.name].place} needs a value.")
    settings = build(flags)
    if wants_help:
        print(_help(settings, plugins=load_plugin is not None))
        sys.exit(0)
    return settings
