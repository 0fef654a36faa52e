"""What --help prints: the settings in groups, each with its value and the string under its field.

A dataclass may have a table `HELP_GROUPS`, from a title to keys. Those groups come first. Any other setting is listed
with its nested dataclass, whose title is the string under that field, or else the field's name.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import textwrap
import typing
from collections.abc import Iterator
from typing import Any

from asrkit.core.settings import Setting, flag_name, flatten, format_value, type_hints, unmet_conditions

_INDENT = " " * 6
_WIDTH = 100
_OTHER_GROUP = "Other settings"
_CONF_HELP = "A YAML file with any of these settings, as `key: value` lines. Flags win over it."
_PLUGIN_HELP = "A Python file that registers parts of your own. It may be repeated."
_LONG_HELP = 30
"""With more settings than this, those that do not apply are left out."""


@functools.cache
def _field_docs(cls: type) -> dict[str, str]:
    """Return the string under each field in the source of `cls` and its bases."""
    docs = {}
    for base in reversed(cls.__mro__[:-1]):
        source = textwrap.dedent(inspect.getsource(base))
        body = ast.parse(source).body[0].body  # type: ignore[attr-defined]
        for field, below in zip(body, body[1:]):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                docs[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return docs


def _documented_settings(part: Any, title: str) -> Iterator[tuple[str, Setting, str]]:
    """Yield the group's title, the setting and its help text. A variant is listed with its selector."""
    cls: type = type(part)
    for field in dataclasses.fields(part):
        value = getattr(part, field.name)
        doc = _field_docs(cls).get(field.name, "")
        if dataclasses.is_dataclass(value):
            own_title = doc.rstrip(".") or field.name.replace("_", " ").capitalize()
            yield from _documented_settings(value, title if "variant" in field.metadata else own_title)
        elif "internal" not in field.metadata:
            yield title, Setting(field, type_hints(cls)[field.name]), doc


def _wrap(text: str, indent: str = _INDENT) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def _heading(setting: Setting, value: Any) -> str:
    """Return `--flag choice|choice  [value]`."""
    flag = f"{flag_name(setting.field.name)} {'|'.join(setting.choices)}".rstrip()
    if setting.field.default is dataclasses.MISSING:
        return f"{flag}  (required)"
    return f"{flag}  [{format_value(value)}]"


def _usage_word(setting: Setting) -> str:
    word = setting.field.metadata["positional"] + ("..." if typing.get_origin(setting.hint) is tuple else "")
    return word if setting.field.default is dataclasses.MISSING else f"[{word}]"


def help_text(settings: Any, command: str | None, takes_plugins: bool, show_all: bool) -> str:
    """Return the help. `show_all` adds the settings that do not apply, and the flags of positional arguments."""
    values = flatten(settings)
    unmet = {key: condition for key, condition in unmet_conditions(settings).items() if key in values}
    hidden = {} if show_all or len(values) <= _LONG_HELP else unmet
    tables = getattr(settings, "HELP_GROUPS", {})
    title_of = {key: title for title, keys in tables.items() for key in keys}
    entries = list(_documented_settings(settings, _OTHER_GROUP))
    # The keys of HELP_GROUPS come first, in its order.
    entries.sort(key=lambda entry: [*title_of, entry[1].field.name].index(entry[1].field.name))

    usage = []
    groups: dict[str, list[str]] = {"Arguments": [], **{title: [] for title in tables}}
    for title, setting, doc in entries:
        key = setting.field.name
        if "positional" in setting.field.metadata:
            usage.append(_usage_word(setting))
            groups["Arguments"] += [f"{flag_name(key)} {usage[-1]}" if show_all else usage[-1], *_wrap(doc)]
        elif key not in hidden:
            needs = f" It needs {unmet[key].example(type(settings))}." if key in unmet else ""
            lines = groups.setdefault(title_of.get(key, title), [])
            lines += [_heading(setting, values[key]), *_wrap(doc + needs)]

    other = groups.pop(_OTHER_GROUP, [])
    has_groups = any(lines for title, lines in groups.items() if title != "Arguments")
    groups[_OTHER_GROUP if has_groups else "Settings"] = other
    conf = ["--conf FILE", *_wrap(_CONF_HELP)]
    if tables:
        first_title = next(iter(tables))
        groups[first_title] = conf + groups[first_title]
    else:
        other += conf
    if takes_plugins and "plugin" not in values:
        other += ["--plugin FILE", *_wrap(_PLUGIN_HELP)]

    lines = [f"usage: {' '.join([command, *usage])} [--flag value ...]", ""] if command else []
    lines.append(inspect.getdoc(settings) or "")
    for title, group in groups.items():
        if group:
            lines += ["", f"{title}:", *("  " + line for line in group)]
    if hidden:
        examples = dict.fromkeys(condition.example(type(settings)) for condition in hidden.values())
        more = f"There are more settings with: {', '.join(examples)}. `--help all` lists them."
        lines += ["", *_wrap(more, indent="")]
    return "\n".join(lines)
