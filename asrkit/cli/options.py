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


def flag(command: argparse.ArgumentParser, name: str, help: str, **options: Any) -> None:
    """Add `--name` to a subcommand. `--a-b` may also be spelt `--a_b`."""
    action = command.add_argument(f"--{name}", help=help, **options)
    if "-" in name:
        options["default"] = argparse.SUPPRESS
        command.add_argument(f"--{action.dest}", help=argparse.SUPPRESS, **options)
