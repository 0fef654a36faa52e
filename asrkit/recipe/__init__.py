"""What a recipe's three scripts call, and the class that uses a trained model."""

from asrkit.data.corpus import Corpus, Transcript
from asrkit.recipe.decode import decode_main
from asrkit.recipe.prepare import CorpusSource, prepare_main
from asrkit.recipe.prepare_config import PrepareConfig
from asrkit.recipe.train import train_main
from asrkit.recipe.transcriber import Transcriber

__all__ = [
    "Corpus",
    "CorpusSource",
    "PrepareConfig",
    "Transcriber",
    "Transcript",
    "decode_main",
    "prepare_main",
    "train_main",
]
