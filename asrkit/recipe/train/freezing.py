"""Choosing, by name, the parts of a model that are not trained."""

import re
from collections.abc import Sequence

from torch import nn

from asrkit.core.errors import AsrkitError, some


def _expanded(pattern: str) -> list[str]:
    """
    >>> _expanded("blocks.0-2")
    ['blocks.0', 'blocks.1', 'blocks.2']
    """
    if not (span := re.fullmatch(r"(.*\.)(\d{1,3})-(\d{1,3})", pattern)) or int(span[2]) > int(span[3]):
        return [pattern]
    return [f"{span[1]}{number}" for number in range(int(span[2]), int(span[3]) + 1)]


def freeze(acoustic: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern is the name of a part, with or without the `encoder.` before it."""
    parameters = dict(acoustic.named_parameters())
    for part in (part for pattern in patterns for part in _expanded(pattern)):
        within = re.compile(rf"(encoder\.)*{re.escape(part)}(\.|$)")
        if not (chosen := [parameter for name, parameter in parameters.items() if within.match(name)]):
            names = (re.sub(r"^(?:encoder\.)*(\w+(\.\d+)?).*", r"\1", name) for name in parameters)
            raise AsrkitError(
                f'the model has no part "{part}" to freeze, only {some(dict.fromkeys(names), 40)}.'
            )
        for parameter in chosen:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise AsrkitError(
            "freeze names every part of the model, so nothing would be trained. Leave some out."
        )
