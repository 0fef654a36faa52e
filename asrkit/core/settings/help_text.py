"""What --help prints: every setting with its value, and the docstring that stands under it."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import textwrap
import typing
from typing import Any

from asrkit.core.settings.building import flatten, leaves

_INDENT = " " * 6
_WIDTH = 100


def _field_docs(cls: type) -> dict[str, str]:
    """Return the string that stands under each field in the source of `cls` and its bases."""
    docs = {}
    for base in reversed(cls.__mro__[:-1]):
        source = textwrap.dedent(inspect.getsource(base))
        body = ast.parse(source).body[0].body  # type: ignore[attr-defined]
        for field, below in zip(body, body[1:]):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                docs[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return docs


def _choices(owner: Any, field: dataclasses.Field[Any]) -> list[str]:
    if "registry" in field.metadata:
        return list(field.metadata["registry"])
    hint = typing.get_type_hints(type(owner))[field.name]
    return [name for name in typing.get_args(hint) if isinstance(name, str)]


def help_text(settings: Any, takes_plugins: bool) -> str:
    lines = [inspect.getdoc(settings) or "", ""]
    lines += ["--conf FILE", _INDENT + "YAML file with any of the settings below."]
    if takes_plugins:
        lines += [
            "--plugin FILE",
            _INDENT + "Python file that registers parts of your own. It may be repeated.",
        ]
    values = flatten(settings)
    for owner, field in leaves(settings):
        value = values[field.name]
        if isinstance(value, list):
            value = ",".join(map(str, value))
        flag = f"--{field.name.replace('_', '-')} {'|'.join(_choices(owner, field))}".rstrip()
        lines.append(f"{flag}  [{value}]")
        doc = _field_docs(type(owner)).get(field.name, "")
        lines += textwrap.wrap(doc, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
    return "\n".join(lines)
