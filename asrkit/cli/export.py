"""`asrkit export`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from asrkit.core.settings import positional, repeated
from asrkit.recipe.export.config import ExportConfig
from asrkit.recipe.export.main import export


@dataclass(frozen=True)
class ExportCommand(ExportConfig):
    """Write a trained model with its graph and its tuned scales, or an open model, to one movable folder.

    The decoding method may be any but nbest-oracle.
    """

    exp_dir: Path = positional("MODEL")
    """An exp/ folder, a checkpoint, or the name or folder of a Hugging Face model."""
    out: Path = positional("OUT")
    """The folder to write."""
    plugin: tuple[Path, ...] = repeated()
    """A Python file that registers the model's encoder, search or scorers. It may be repeated."""

    def run(self) -> None:
        export(dataclasses.replace(self, exp_dir=self.exp_dir.absolute()), self.out)
