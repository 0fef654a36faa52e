"""Describing the programs' flags.

A program that reads settings checks all of them before it prints `--help`, so it is described by command
lines that it must accept. One that uses argparse is described by its parser's arguments.
"""

import argparse
import re
import shlex
from unittest import mock

from tests.releases.commands import ROOT, run

_SETTING = re.compile(r"^(--[\w-]+) ?([^\s\[]*)  \[(.*)\]$", re.MULTILINE)


def write_named_files(folder):
    """Write the files that the stored command lines give to --conf and --plugin."""
    (folder / "empty.yaml").touch()
    (folder / "empty.py").touch()


def accepted_lines(program, folder, seen_choices):
    """Return command lines that between them give every flag of `program`, and every choice of a flag.

    Choices that are in the set `seen_choices` are left out, and the others are added to it.
    """
    printed = run(f"{program} --help", folder)
    every_flag = []
    choice_lines = {}
    for flag, choices, default in _SETTING.findall(printed):
        default = default.replace(f"{ROOT}/", "").replace(f"{folder}/", "")
        every_flag.append(shlex.quote(f"{flag}={default}"))
        unseen = [f"{flag}={choice}" for choice in choices.split("|") if choice]
        unseen = [choice for choice in unseen if choice not in seen_choices]
        seen_choices.update(unseen)
        for number, choice in enumerate(unseen):
            choice_lines.setdefault(number, []).append(choice)
    every_flag.append("--conf empty.yaml")
    if "--plugin FILE" in printed:
        every_flag.append("--plugin empty.py")
    return [" ".join(words) for words in (every_flag, *choice_lines.values())]


def listed_flags(program, folder):
    """Return the flags that `--help` lists, for a program that does not check its flags before that."""
    return re.findall(r"^\s*(--[\w-]+)", run(f"{program} --help", folder), re.MULTILINE)


def parser_arguments(program, folder):
    """Return how each argument is given: a flag by each of its spellings, any other by its position."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        run(f"{program} --help", folder)
    parser = print_help.call_args.args[0]
    arguments = {}
    position = 0
    for action in parser._actions:
        names = action.option_strings
        if not names:
            position += 1
            names = [f"argument {position}"]
        for name in names:
            arguments[name] = {
                "values": action.nargs,
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
    return arguments


def broken_arguments(old, new):
    """Return what would break a command line that was written for the arguments `old`."""
    wider = {None: (None, "?", "+", "*"), "?": ("?", "*"), "+": ("+", "*")}
    changes = []
    for name, was in old.items():
        if name not in new:
            changes.append(f"{name} is gone")
            continue
        now = new[name]
        if now["values"] not in wider.get(was["values"], [was["values"]]):
            changes.append(f"{name} takes another number of values")
        if now["choices"] and not (was["choices"] and set(was["choices"]) <= set(now["choices"])):
            changes.append(f"{name} has fewer choices")
    for name, now in new.items():
        if now["required"] and not (name in old and old[name]["required"]):
            changes.append(f"{name} is now required")
    return changes
