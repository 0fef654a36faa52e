"""The heads that `--loss` can name, the user's own among them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import variant
from asrkit.models.heads.graph_head import CtcConfig, MmiConfig
from asrkit.models.heads.transducer import TransducerConfig

HEADS: dict[str, type] = {"mmi": MmiConfig, "ctc": CtcConfig, "transducer": TransducerConfig}


@dataclass(frozen=True)
class HeadConfig:
    loss: str = "mmi"
    """The head and its objective: mmi, ctc, transducer or one from --plugin. mmi and ctc sum over pronunciations and
    optional silence."""
    head: Any = variant("loss", HEADS)


def register_head(name: str, settings: type) -> None:
    """Make a head available as `--loss name`.

    `settings` is a dataclass with a default for every field; each field becomes a flag. Its method
    `build(context)` takes a `HeadContext`, and returns a `Head`.
    """
    if not dataclasses.is_dataclass(settings) or not hasattr(settings, "build"):
        raise AsrkitError(
            f'the settings of the head "{name}" must be a dataclass with a method build(context).'
        )
    if HEADS.setdefault(name.lower(), settings) is not settings:
        raise AsrkitError(f'there is already a head called "{name}". Register yours under another name.')
