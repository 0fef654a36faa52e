"""Reading settings from YAML files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from asrkit.core.errors import AsrkitError
from asrkit.core.settings.values import Given
from asrkit.core.textfile import read_text

_ADVICE = "Write each setting as: key: value"
_DEEPEST = 20
"""Settings nest only as a list of words. Far deeper nesting is refused before it exhausts the stack."""


def _compose(path: Path) -> yaml.Node | None:
    """Return the file's nodes, in which an alias is a reference and nothing has been expanded."""
    text = read_text(path).replace("\t", " ").replace("\N{NO-BREAK SPACE}", " ")
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _DEEPEST and event.start_mark:
                raise AsrkitError(f"{path}:{event.start_mark.line + 1}: settings do not nest. {_ADVICE}")
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        problem = getattr(error, "problem", "this is not YAML")
        raise AsrkitError(f"{path}:{line}: {problem}. {_ADVICE}") from None


def _scalar(node: yaml.Node, path: Path) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise AsrkitError(
            f"{path}:{node.start_mark.line + 1}: settings do not nest. Write each one as: key: value"
        )
    return None if node.tag.endswith(":null") else node.value


def _value(node: yaml.Node, path: Path) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_scalar(item, path) for item in node.value]
    return _scalar(node, path)


def _own_settings(path: Path, depth: int) -> dict[str, Given]:
    """Return what stands in the file itself, each value marked with the file's `revision`."""
    root = _compose(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise AsrkitError(f"{path}:{root.start_mark.line + 1}: write each setting as: key: value")
    given: dict[str, Given] = {}
    for key_node, value_node in root.value:
        key = str(_scalar(key_node, path)).replace("-", "_").lower()
        place = f"{path}:{key_node.start_mark.line + 1}"
        if key in given:
            raise AsrkitError(f"{place}: {key} is also set at {given[key].place}. Keep one of them.")
        given[key] = Given(_value(value_node, path), place, path.parent, depth=depth)
    revision = given.pop("revision", Given(1, ""))
    if not str(revision.value).isdecimal():
        raise AsrkitError(f'{revision.place}: revision must be a whole number, not "{revision.value}".')
    return {key: each._replace(revision=int(revision.value)) for key, each in given.items()}


def read_yaml_settings(path: Path, including: tuple[Path, ...] = ()) -> dict[str, Given]:
    """Return the `key: value` lines. Values stay text until their field's type is known, so `no` is a word.

    The key `base` names files, relative to this one, whose settings apply where this one is silent.
    `including` holds the files that have led to this one.
    """
    given = _own_settings(path, len(including) + 1)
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
