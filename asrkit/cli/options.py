"""Declaring a subcommand's flags, and the types of their values."""

from __future__ import annotations

import argparse
import math
from typing import Any


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10_000:
        raise argparse.ArgumentTypeError(f'must be a whole number from 1 to 10000, not "{text}"')
    return int(text)


def _float_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def number(text: str) -> float:
    value = _float_or_nan(text)
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f'must be a number, not "{text}"')
    return value


def positive(text: str) -> float:
    value = _float_or_nan(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f'must be a number above 0, not "{text}"')
    return value


class _StoreOnce(argparse.Action):
    """Refuses a second value, which would replace the first in silence."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        first = vars(namespace).setdefault("given", {}).setdefault(self.dest, values)
        if first != values:
            parser.error(f"{option_string} takes one value, and was given {first} and {values}. Keep one.")
        setattr(namespace, self.dest, values)


def flag(command: argparse.ArgumentParser, name: str, help: str, **options: Any) -> None:
    """Add `--name` to a subcommand. `--a-b` may also be spelt `--a_b`."""
    options.setdefault("action", _StoreOnce)
    action = command.add_argument(f"--{name}", help=help, **options)
    if "-" in name:
        options["default"] = argparse.SUPPRESS
        command.add_argument(f"--{action.dest}", help=argparse.SUPPRESS, **options)
