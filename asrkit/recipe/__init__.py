"""What a recipe's scripts call, and the class that uses a trained model."""

from asrkit.corpus.transcripts import Corpus, Transcript
from asrkit.inference.transcriber import Transcriber
from asrkit.recipe.decode.main import decode_main
from asrkit.recipe.lm.main import train_lm_main
from asrkit.recipe.prepare.config import PrepareConfig
from asrkit.recipe.prepare.stages import CorpusSource, prepare_main
from asrkit.recipe.train.main import train_main

__all__ = [
    "Corpus",
    "CorpusSource",
    "PrepareConfig",
    "Transcriber",
    "Transcript",
    "decode_main",
    "prepare_main",
    "train_lm_main",
    "train_main",
]
