"""The heads that `--loss` can name. `losses/head.py` has their base class, and `losses/sequence.py` CTC and LF-MMI."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import register, variant
from asrkit.losses.head import Head, HeadContext
from asrkit.losses.sequence import CtcConfig, MmiConfig
from asrkit.models.heads.tdt import TdtConfig
from asrkit.models.heads.transducer import TransducerConfig

HEADS: dict[str, type] = {
    "mmi": MmiConfig,
    "ctc": CtcConfig,
    "transducer": TransducerConfig,
    "tdt": TdtConfig,
}


@dataclass(frozen=True)
class HeadConfig:
    loss: str = "mmi"
    """The loss: mmi (LF-MMI), ctc, transducer, tdt (Parakeet's, with --tokens pretrained) or one from --plugin. mmi and
    ctc sum over all pronunciations and optional silence. Add it to --help to see that loss's settings."""
    head: Any = variant("loss", HEADS)

    def build(self, context: HeadContext) -> Head:
        head = self.head.build(context)
        if not isinstance(head, Head):
            raise AsrkitError(f'build() of the head "{self.loss}" must return an asrkit.models.Head.')
        return head


def register_head(name: str, settings: type) -> None:
    """Make a head available as `--loss name`.

    `settings` is a dataclass with a default for every field; each field becomes a flag. Its method
    `build(context)` takes a `HeadContext`, and returns a `Head`.
    """
    if not dataclasses.is_dataclass(settings) or not hasattr(settings, "build"):
        raise AsrkitError(
            f'the settings of the head "{name}" must be a dataclass with a method build(context).'
        )
    register(HEADS, name, settings, "a head")
