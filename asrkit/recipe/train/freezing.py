"""Choosing, by name, the parts of a model that are not trained."""

import re
from collections.abc import Sequence

from torch import nn

from asrkit.core.errors import AsrkitError, some


def _expanded(pattern: str) -> list[str]:
    """Return the names that a pattern stands for, which may end in a range.

    >>> _expanded("blocks.0-2")
    ['blocks.0', 'blocks.1', 'blocks.2']
    """
    span = re.fullmatch(r"(?P<prefix>.*\.)(?P<first>\d{1,3})-(?P<last>\d{1,3})", pattern)
    if not span:
        return [pattern]
    numbers = range(int(span["first"]), int(span["last"]) + 1)
    return [f"{span['prefix']}{number}" for number in numbers] or [pattern]


def _part_of(parameter_name: str) -> str:
    """Return the name of the part that holds a parameter.

    >>> _part_of("encoder.blocks.3.norm.weight")
    'blocks.3'
    """
    return re.sub(r"^(?:encoder\.)*(\w+(\.\d+)?).*", r"\1", parameter_name)


def _freeze_part(parameters: dict[str, nn.Parameter], part: str) -> None:
    within = re.compile(rf"(encoder\.)*{re.escape(part)}(\.|$)")
    chosen = [parameter for name, parameter in parameters.items() if within.match(name)]
    if not chosen:
        parts = dict.fromkeys(map(_part_of, parameters))
        raise AsrkitError(f'the model has no part "{part}" to freeze, only {some(parts, 40)}.')
    for parameter in chosen:
        parameter.requires_grad_(False)


def freeze(acoustic: nn.Module, patterns: Sequence[str]) -> None:
    """Stop the training of some parts. A pattern is a part's name, with or without the `encoder.` before it."""
    parameters = dict(acoustic.named_parameters())
    for pattern in patterns:
        for part in _expanded(pattern):
            _freeze_part(parameters, part)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise AsrkitError(
            "freeze names every part of the model, so nothing would be trained. Leave some out."
        )
