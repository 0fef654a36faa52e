"""Describing the public names, and finding the changes that would break a program that uses them."""

import dataclasses
import importlib
import inspect
import pkgutil

import asrkit

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_NAMED = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
_ANY_DEFAULT = "..."


def _parameters(function):
    """Return `NAME KIND [DEFAULT]` for each parameter. Only a plain default's value is kept."""
    lines = []
    for parameter in inspect.signature(function).parameters.values():
        line = f"{parameter.name} {parameter.kind.name}"
        if isinstance(parameter.default, None | bool | int | float | str | tuple):
            line += f" {parameter.default!r}"
        elif parameter.default is not parameter.empty:
            line += f" {_ANY_DEFAULT}"
        lines.append(line)
    return lines


def _constructor(cls):
    """Return the parameters of `cls`, or None if programs do not call it."""
    if getattr(cls, "_is_protocol", False) or issubclass(cls, Exception):
        return None
    if cls.__name__.endswith("Config"):  # settings go by name, and a release may choose other defaults
        return [f"{field.name} KEYWORD_ONLY {_ANY_DEFAULT}" for field in dataclasses.fields(cls)]
    parameters = _parameters(cls)
    if any(line.startswith("_") for line in parameters):
        return None
    return parameters


def _members(cls):
    """Return the parameters of each public method, and None for each field or property."""
    members = {}
    for base in cls.__mro__:
        if not base.__module__.startswith("asrkit"):
            continue
        for name in [*inspect.get_annotations(base), *vars(base)]:
            if name.startswith("_") and name not in ("__call__", "__len__", "__getitem__", "__iter__"):
                continue
            member = getattr(cls, name, None)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            members[name] = _parameters(member) if is_method else None
    return members


def describe(thing):
    if not inspect.isclass(thing):
        return {"parameters": _parameters(thing), "members": {}, "kinds": []}
    kinds = {
        "protocol": getattr(thing, "_is_protocol", False),
        "dataclass": dataclasses.is_dataclass(thing),
        "tuple": issubclass(thing, tuple),
        "exception": issubclass(thing, Exception),
    }
    return {
        "parameters": _constructor(thing),
        "members": _members(thing),
        "kinds": [kind for kind, holds in kinds.items() if holds],
    }


def describe_public_names():
    """Return the description of each name in a subpackage's `__all__`, by its full name."""
    described = {}
    for package in pkgutil.iter_modules(asrkit.__path__, "asrkit."):
        module = importlib.import_module(package.name)
        for name in module.__all__:
            described[f"{package.name}.{name}"] = describe(getattr(module, name))
    return described


def _split(lines):
    """Return (name, kind, default) for each parameter; a required one's default is empty."""
    return [tuple(f"{line} ".split(" ", 2)) for line in lines]


def _broken_calls(old_lines, new_lines):
    """Yield each reason why a call that fitted the old parameters fails, or means something else, now."""
    if old_lines is None:
        return
    if new_lines is None:
        yield "can no longer be called"
        return
    old = _split(old_lines)
    new = _split(new_lines)
    matched = set()
    for position, (name, kind, default) in enumerate(old):
        if kind in _VARIADIC:
            fits = [each for each in new if each[1] == kind]
        elif kind in _POSITIONAL:
            fits = [each for each in new[position : position + 1] if each[1] in _POSITIONAL]
        else:
            fits = new
        if kind in _NAMED:
            fits = [each for each in fits if each[0] == name and each[1] in _NAMED]
        if not fits:
            yield f"{name} is gone, or cannot be passed as before"
            continue
        matched.add(fits[0])
        new_default = fits[0][2]
        if default and not new_default:
            yield f"{name} is now required"
        elif default.strip() not in ("", _ANY_DEFAULT) and new_default != default:
            yield f"the default of {name} was {default.strip()}, and is {new_default.strip()}"
    for name, kind, default in set(new) - matched:
        if not default and kind not in _VARIADIC:
            yield f"{name} is new and required"


def breaking_changes(old, new):
    """Return what would break a program that was written against the description `old`."""
    changes = list(_broken_calls(old["parameters"], new["parameters"]))
    changes += [f"is no longer a {kind}" for kind in old["kinds"] if kind not in new["kinds"]]
    for name, parameters in old["members"].items():
        if name not in new["members"]:
            changes.append(f"{name} is gone")
        elif parameters is None and new["members"][name] is not None:
            changes.append(f"{name} is now a method")
        else:
            changes += [f"{name}: {change}" for change in _broken_calls(parameters, new["members"][name])]
    if "protocol" in old["kinds"]:
        added = new["members"].keys() - old["members"].keys()
        changes += [f"{name} is new, and users' own classes lack it" for name in sorted(added)]
    if "tuple" in old["kinds"] and len(new["parameters"] or ()) != len(old["parameters"]):
        changes.append("unpacks to another number of values")
    return changes
