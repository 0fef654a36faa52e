"""What a recipe's three scripts call."""

from asrkit.data.corpus import Corpus, Transcript
from asrkit.recipe.decode import decode_main
from asrkit.recipe.prepare import CorpusSource, prepare_main
from asrkit.recipe.prepare_config import PrepareConfig
from asrkit.recipe.train import train_main

__all__ = [
    "Corpus",
    "CorpusSource",
    "PrepareConfig",
    "Transcript",
    "decode_main",
    "prepare_main",
    "train_main",
]
