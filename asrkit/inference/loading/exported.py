"""TEMPORARY re-exports."""
# ruff: noqa

from pathlib import Path
from asrkit.inference.exported import WORD_LM as WORD_LM
from asrkit.inference.locating import DESCRIPTION as DESCRIPTION
from asrkit.inference.model import Model


class Export:
    def __init__(self, folder: Path) -> None:
        loaded = Model.load(folder, needs=["training"])
        self.folder = folder
        self.model = loaded.network
        self.speller = loaded.speller
