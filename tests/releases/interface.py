"""Listing the public names and the programs' flags, and finding those that the manual shows."""

import importlib
import inspect
import pkgutil
import re

import asrkit
from tests.releases.commands import ROOT, run

_FLAG = re.compile(r"^  (--[\w-]+)(?: ([\w.-]+(?:\|[\w.-]+)+))?", re.MULTILINE)
"""A flag in `--help`, and its choices as `a|b`."""


def _keywords(name, function):
    try:
        return [f"{name}({parameter}=)" for parameter in inspect.signature(function).parameters]
    except ValueError:  # an exception has no signature
        return []


def _members(cls):
    own_classes = [base for base in cls.__mro__ if base.__module__.startswith("asrkit")]
    names = {name for base in own_classes for name in [*inspect.get_annotations(base), *vars(base)]}
    return sorted(name for name in names if not name.startswith("_"))


def public_names():
    """Return each public name with its parts, such as `Transcriber.align` and `Transcriber.stream(chunk_ms=)`."""
    names = {}
    for package in pkgutil.iter_modules(asrkit.__path__, "asrkit."):
        module = importlib.import_module(package.name)
        for name in getattr(module, "__all__", []):
            thing = getattr(module, name)
            parts = _keywords(name, thing)
            for member in _members(thing) if inspect.isclass(thing) else []:
                parts.append(f"{name}.{member}")
                if callable(getattr(thing, member, None)):
                    parts += _keywords(f"{name}.{member}", getattr(thing, member))
            names[f"{package.name}.{name}"] = parts
    return names


def flags(program, folder):
    """Return the flags that `--help all` lists, and each choice of a flag as `--flag choice`."""
    listed = []
    for flag, choices in _FLAG.findall(run(f"{program} --help all", folder)):
        listed += [flag, *(f"{flag} {choice}" for choice in re.findall(r"[\w-]+", choices))]
    return listed


def _pages():
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("egs/*/README.md")]
    return [path.read_text(encoding="utf-8") for path in paths]


def names_in_the_manual():
    """Return `public_names`, less the members and the keywords that stand nowhere in the manual's code."""
    code = "\n".join(re.findall(r"```.*?```|`[^`]+`", "\n".join(_pages()), re.DOTALL))
    return {name: [part for part in parts if _is_shown(part, code)] for name, parts in public_names().items()}


def _is_shown(part, code):
    owner, _, keyword = part.removesuffix("=)").partition("(")
    name = owner.rpartition(".")[2]
    if keyword:
        return bool(re.search(rf"\b{name}\([^\n]*\b{keyword}=", code))
    return bool(re.search(rf"\.{name}\b|def {name}\(|`{name}[`(]", code))


def flags_in_the_manual(program, folder):
    words = set(re.findall(r"[\w-]+", " ".join(_pages())))
    return [flag for flag in flags(program, folder) if words.issuperset(flag.split())]
