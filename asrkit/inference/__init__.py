"""Using a trained model."""

from asrkit.decoding.scorers.scorer import Scorer
from asrkit.inference.scorers import ScorerContext, register_scorer
from asrkit.inference.streams import Settled, Stream
from asrkit.inference.transcriber import Transcriber

__all__ = ["Scorer", "ScorerContext", "Settled", "Stream", "Transcriber", "register_scorer"]
